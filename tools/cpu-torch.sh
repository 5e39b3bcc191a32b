#!/bin/sh
# For the Makefile: puts PyTorch's CPU build in .venv on Linux without an NVIDIA GPU.
# There the ordinary build brings gigabytes of CUDA. On other systems it does not.
trap 'exit 130' INT
version=$(sed -n 's/^torch==//p' constraints.txt)
index=${TORCH_CPU_INDEX-https://download.pytorch.org/whl/cpu}
# Without what it depends on, which the ordinary index then gives.
install() { .venv/bin/python -m pip install --disable-pip-version-check --no-deps "$@"; }

[ "$(uname -s)" = Linux ] || exit 0
.venv/bin/python -m pip show torch 2>/dev/null | grep -q "^Version: $version" && exit 0
if [ "$TORCH" != cuda ] && ! nvidia-smi -L >/dev/null 2>&1; then
    echo "No NVIDIA GPU was found, so installing the CPU build of PyTorch $version."
    echo "For the CUDA build instead, delete .venv and add TORCH=cuda to this command."
    # A mirror or a folder that pip already knows comes first.
    install --quiet "torch==$version+cpu" 2>/dev/null && exit 0
    [ -n "$index" ] && install --index-url "$index" --retries 1 --timeout 15 "torch==$version+cpu" && exit 0
    echo "The CPU build could not be installed."
fi
echo "PyTorch $version will come with CUDA, which is a download of about 3 GB."
