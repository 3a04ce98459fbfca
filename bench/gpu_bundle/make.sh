#!/usr/bin/env bash
# make.sh TOOLCHAIN BUILD BUNDLE: gathers the programs that need a real GPU, with their libraries, and
# the Python package. The bundle is laid out as a checkout is, so its scripts also run from one.
set -euo pipefail
readonly toolchain=$1 build=$2 bundle=$3
readonly binaries=(bin/healthpill bench/kernel_bench tests/real_gpu_test python/healthpill/_native.abi3.so)
readonly most_mib=50

rm -rf "$bundle"
mkdir -p "$bundle"/{bench/gpu_bundle,build/python}
cp bench/{gpu_rows,language_models,servers,table}.py "$bundle/bench"
cp bench/gpu_bundle/*.py "$bundle/bench/gpu_bundle"
cp bench/gpu_bundle/run "$bundle"
tar -C "$build/python" --exclude healthpill/bin --exclude '*.so' --exclude __pycache__ --dereference \
  -c healthpill | tar -C "$bundle/build/python" -x
ln -s ../../bin "$bundle/build/python/healthpill/bin"
for binary in "${binaries[@]}"; do
  install -D --strip "$build/$binary" "$bundle/build/$binary"
done
python cmake/portable.py "$toolchain" gather "$bundle/build/lib" "${binaries[@]/#/$bundle/build/}"

# `run` unpacks these.
cp -r "$build/tests/captures" "$bundle/build/tests"
tar -C "$bundle/build" -czf "$bundle/packed.tar.gz" --remove-files lib tests/captures

# A copy elsewhere must start, and take nothing from the toolchain.
elsewhere=$(mktemp -d)
trap 'rm -rf "$elsewhere"' EXIT
cp -r "$bundle"/. "$elsewhere"
tar -C "$elsewhere/build" -xzf "$bundle/packed.tar.gz"
if ldd "${binaries[@]/#/$elsewhere/build/}" | grep -F -e "$toolchain" -e libstdc++ -e 'not found'; then
  echo "the bundle lacks the libraries above" >&2
  exit 1
fi
env -i "$elsewhere/build/bin/healthpill" demo >/dev/null
env -i "$elsewhere/build/bench/kernel_bench" --benchmark_list_tests >/dev/null
env -i "$elsewhere/build/tests/real_gpu_test" --gtest_list_tests >/dev/null

mib=$(du -sm "$bundle" | cut -f1)
if ((mib >= most_mib)); then
  echo "the bundle is $mib MiB, and should be under $most_mib" >&2
  exit 1
fi
echo "$bundle is ready ($mib MiB). Copy it to a machine with a GPU, and start ./run there."
