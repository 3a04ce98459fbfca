#!/usr/bin/env bash
# make.sh BUILD BUNDLE: gathers the programs that need a real GPU, with their libraries.
set -euo pipefail
readonly build=$1 bundle=$2
readonly most_mib=50

# The driver's library is built against the target's own glibc, so that one cannot come along.
libraries_beyond_glibc() {
  ldd "$@" | awk '$2 == "=>" && $1 !~ /^(ld-linux|lib(c|dl|m|pthread|resolv|rt)\.so)/ { print $3 }' | sort -u
}

rm -rf "$bundle"
mkdir -p "$bundle/bin" "$bundle/lib"
cp "$build/bin/healthpill" "$build/bench/kernel_bench" "$build/tests/real_gpu_test" "$bundle/bin"
libraries_beyond_glibc "$bundle"/bin/* | xargs cp --target-directory "$bundle/lib"
strip "$bundle"/bin/*
# shellcheck disable=SC2016  # $ORIGIN is for the loader.
patchelf --force-rpath --set-rpath '$ORIGIN/../lib' "$bundle"/bin/*
tar -C "$build/tests" -czf "$bundle/captures.tar.gz" captures
install "$(dirname "$0")/run.sh" "$bundle/run"

# A copy elsewhere must start, and take nothing but glibc from this machine.
elsewhere=$(mktemp -d)
trap 'rm -rf "$elsewhere"' EXIT
cp -r "$bundle"/. "$elsewhere"
if libraries_beyond_glibc "$elsewhere"/bin/* | grep -v "^$elsewhere/"; then
  echo "the bundle lacks the libraries above" >&2
  exit 1
fi
env -i "$elsewhere/bin/healthpill" demo >/dev/null
env -i "$elsewhere/bin/kernel_bench" --benchmark_list_tests >/dev/null
env -i "$elsewhere/bin/real_gpu_test" --gtest_list_tests >/dev/null

mib=$(du -sm "$bundle" | cut -f1)
if ((mib >= most_mib)); then
  echo "the bundle is $mib MiB, and should be under $most_mib" >&2
  exit 1
fi
echo "$bundle is ready ($mib MiB). Copy it to a machine with a GPU, and start ./run there."
