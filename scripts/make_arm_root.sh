#!/usr/bin/env bash
# Makes FOLDER/python, which runs a base install of fedfit on an emulated Cortex-A72, the Pi 4's core.
set -euo pipefail
root=$(realpath -m "$1")
project=$(realpath "$(dirname "$0")/..")
for program in qemu-aarch64-static micromamba; do
    command -v $program >/dev/null || { echo "This needs $program. Debian has qemu-user-static." >&2; exit 1; }
done

[ -d "$root/env" ] || CONDA_OVERRIDE_GLIBC=2.28 micromamba create --yes --quiet --prefix "$root/env" \
    --platform linux-aarch64 --override-channels --channel conda-forge --no-pyc \
    python=3.11 sysroot_linux-aarch64=2.28 libstdcxx
"$project/.venv/bin/pip" install --quiet --upgrade --no-compile --only-binary=:all: \
    --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --target "$root/env/lib/python3.11/site-packages" "$project"

# ONNX Runtime reads the processor's features here, and crashes on those of the host.
sysroot=$root/env/aarch64-conda-linux-gnu/sysroot
mkdir -p "$sysroot/proc"
for ((core = 0; core < $(nproc --all); core++)); do
    printf 'processor\t: %d\nFeatures\t: fp asimd evtstrm crc32 cpuid\nCPU implementer\t: 0x41\n' $core
    printf 'CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd08\nCPU revision\t: 3\n\n'
done >"$sysroot/proc/cpuinfo"

# It names itself as the program, so that the worker is emulated too.
cat >"$root/python" <<END
#!/bin/sh
export PYTHONHOME="$root/env" PYTHONDONTWRITEBYTECODE=
exec qemu-aarch64-static -cpu cortex-a72 -L "$sysroot" -0 "$root/python" "$root/env/bin/python3.11" "\$@"
END
chmod +x "$root/python"
