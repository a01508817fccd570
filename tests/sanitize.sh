#!/usr/bin/env bash
# Builds the CPU kernels with AddressSanitizer and UBSan, and runs their tests and five minutes of
# the fuzzer on that build. Needs GCC, and a Python that has the test extra.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
target=$root/build/sanitized

CMAKE_BUILD_TYPE=None DSTL_OPS_CUDA=0 \
  CXXFLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" \
  "$python" -m pip install --no-deps --no-build-isolation --upgrade --target "$target" "$root"

# Python itself is not instrumented, so the runtime is preloaded, and with it the C++ library whose
# exceptions it intercepts. Python never frees some of its memory.
cd "$target"
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0
"$python" -m pytest "$root"/tests/test_{losses,kernels,two_sample,cpu,gate,convlstm,fuzz}.py -k cpu- \
  --capture=sys "$@"
PYTHONPATH=$root/tests "$python" -m fuzz --seconds 300 --route eager \
  --backend "cpu-$("$python" -c "from dstl_ops.backends import _cpu; print(*_cpu.kernels)" | cut -d ' ' -f 1)"
