#!/bin/sh
# `make test-arm`: the pinned runs on an emulated Arm Neoverse N1, which must give the pinned bits.
# It needs micromamba, and Debian's qemu-user, libc6-arm64-cross and libstdc++6-arm64-cross.
set -eu
python=$1 arm=$2
site=$arm/lib/python3.11/site-packages

if [ ! -d "$site/numba" ]; then
    micromamba create -y -q -p "$arm" -c conda-forge --platform linux-aarch64 python=3.11
    "$python" -m pip install -q --target "$site" --only-binary :all: --python-version 3.11 \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64 .
    rm -r "$site/ruda_np" "$site/ruda_np_cpu" "$site/ruda_np_cuda"  # the checkout's are the ones to test
fi

# LLVM would read the host's /proc/cpuinfo.
PYTHONPATH=.:backends NUMBA_CACHE_DIR=$arm/kernels RUDA_NP_NUM_THREADS=1 \
    NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES=+neon,+fp-armv8 \
    qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1 "$arm/bin/python3.11" \
    -m tests.exact.pinned >"$arm/found.json"
diff tests/exact/pinned.json "$arm/found.json"
echo "aarch64 gives the pinned bits"
