#!/usr/bin/env bash
# Builds the fuzzer into build/fuzz and runs it on each parser, or on those that are named.
#
# Usage: run.sh                      A short run from a fixed seed
#        run.sh SECONDS [TARGET...]  That long for each target, from a random seed
#
# It does without CMake, whose targets would bring in gRPC, SQLite and the kernels.
set -euo pipefail
cd "$(dirname "$0")/../.."

readonly compiler=clang++-${LLVM_VERSION:-22}
readonly out=build/fuzz

# The executions of the short run: a second or two for each target.
declare -rA runs=(
  [condition]=5000 [dumps]=1000 [event]=5000 [events_file]=2000
  [graph]=2000 [metadata]=1500 [rank_file]=3000 [slice]=3000 [sources]=2000
)

# Recording where each block was allocated is slow. Repeating a failure by itself shows it.
export ASAN_OPTIONS=malloc_context_size=0

# compile NAME FLAGS SOURCE...: as one translation unit, since the headers take most of the time.
compile() {
  local flags
  read -ra flags <<<"$2"
  printf '#include "%s"\n' "${@:3}" >"$out/$1.cc"
  # What clang finds deprecated is in abseil and in GCC's library.
  ccache "$compiler" -std=c++20 -O0 -gline-tables-only -DNDEBUG -I. -isystem "$out" \
    -Wall -Wextra -Werror -Wno-missing-field-initializers -Wno-deprecated \
    "${flags[@]}" -c "$out/$1.cc" -o "$out/$1.o"
}

build() {
  local sanitize="-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
  local parsers libraries
  mkdir -p "$out"
  protoc --cpp_out "$out" proto/tensorflow/{debug_service,event,graph}.proto proto/healthpill/v1/collector.proto
  compile parsers "$sanitize -fsanitize=fuzzer-no-link" \
    service/ingest/tfdbg/{data_type,dumps,event,events_file,graph,metadata,sources}.cc \
    service/debugger/{condition,slice}.cc \
    service/model/{cause,function_traits,json,name_pattern,op_traits,record}.cc \
    service/ingest/files/{contents,frames}.cc service/ingest/native/{batch,tensor}.cc service/model/loss/*.cc \
    kernels/dtype.cc &
  parsers=$!
  # Coverage of the oracles would only mislead the fuzzer.
  compile targets "$sanitize" tests/fuzz/*.cc
  compile protos -w proto/tensorflow/{debug_service,event,graph}.pb.cc
  compile collector -w proto/healthpill/v1/collector.pb.cc
  wait "$parsers"
  read -ra libraries <<<"$(pkg-config --libs absl_statusor absl_str_format absl_strings protobuf re2 spdlog zlib)"
  # Of the copies of an inline function the first is kept, which should be the one with coverage.
  "$compiler" -fsanitize=fuzzer,address,undefined "$out"/{parsers,targets,protos,collector}.o \
    "${libraries[@]}" -o "$out/fuzzer"
}

# fuzz TARGET FLAG...
fuzz() {
  local corpus=$out/corpus/$1 log=$out/$1.log
  rm -rf "$corpus"
  mkdir -p "$corpus"
  if ! (cd "$corpus" && FUZZ_TARGET=$1 FUZZ_WRITE_SEEDS=1 ../../fuzzer . -max_len=8000 \
    -len_control=100 -reload=0 -timeout=20 -malloc_limit_mb=64 "-artifact_prefix=../../$1-" \
    "${@:2}") >"$log" 2>&1; then
    tail -n 60 "$log" | cut -c 1-200
    echo "fuzz: $1 failed; repeat it with FUZZ_TARGET=$1 $out/fuzzer $out/$1-KIND-HASH"
    return 1
  fi
  echo "fuzz: $1: $(tail -n 1 "$log")"
}

if [[ ! ${1-1} =~ ^[1-9][0-9]*$ ]]; then
  echo "Usage: $0 [SECONDS [TARGET...]]" >&2
  exit 2
fi
targets=("${@:2}")
((${#targets[@]} > 0)) || targets=("${!runs[@]}")

build
failed=0
for target in "${targets[@]}"; do
  if (($# == 0)); then
    fuzz "$target" -seed=1 "-runs=${runs[$target]}" || failed=1
  else
    fuzz "$target" "-max_total_time=$1" -entropic_scale_per_exec_time=1 || failed=1
  fi
done
exit "$failed"
