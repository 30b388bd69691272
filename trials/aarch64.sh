#!/bin/bash
# Run the kernel tests on an emulated 64-bit Arm CPU: trials/aarch64.sh FOLDER [PYTEST ARGUMENTS]
# Needs Debian's qemu-user-static and mmdebstrap, and pip. FOLDER keeps an Arm Python between runs;
# remove it when the dependencies change.
set -euo pipefail

directory=$(realpath -m "${1:?Give a directory for the Arm Python}")
shift
cd "$(dirname "$0")/.."
[[ $# -gt 0 ]] || set -- tests/hmm tests/features tests/_numba

if [[ ! -e $directory/ready ]]; then
    rm -rf "$directory/debian" "$directory/packages"
    mkdir -p "$directory"
    mmdebstrap --quiet --variant=extract --architectures=arm64 \
        --include=python3.11,libstdc++6,libgomp1 bookworm "$directory/debian"
    "${PYTHON:-python3}" -m pip install --quiet --target "$directory/packages" --only-binary :all: \
        --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        --constraint deploy/constraints.txt . hypothesis pytest
    rm -r "$directory"/packages/mrhmm_geo  # only its dependencies are needed
    touch "$directory/ready"
fi

# With -0 this script is `sys.executable`, so that a test's subprocesses are emulated too.
cat > "$directory/python" <<END
#!/bin/sh
exec qemu-aarch64-static -cpu neoverse-n1 -L "$directory/debian" -0 "$directory/python" \\
    "$directory/debian/usr/bin/python3.11" "\$@"
END
chmod +x "$directory/python"

unset OPENBLAS_CORETYPE
export PYTHONHOME=$directory/debian/usr PYTHONPATH=$PWD:$directory/packages
export NUMBA_CACHE_DIR=$directory/kernels OPENBLAS_NUM_THREADS=1
rm -rf "$NUMBA_CACHE_DIR"
"$directory/python" -c "import llvmlite.binding as b; print(b.get_process_triple(), b.get_host_cpu_name())"
exec "$directory/python" -m pytest -p no:cacheprovider "$@"
