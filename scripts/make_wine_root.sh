#!/usr/bin/env bash
# Makes FOLDER/python, which runs fedfit and its coordinator on a Windows Python under Wine.
set -euo pipefail
root=$(realpath -m "$1")
project=$(realpath "$(dirname "$0")/..")
for program in wine micromamba ld; do
    command -v $program >/dev/null || { echo "This needs $program. Debian has wine and binutils." >&2; exit 1; }
done
[ -d "$root/env" ] || micromamba create --yes --quiet --prefix "$root/env" \
    --platform win-64 --override-channels --channel conda-forge --no-pyc python=3.11
# Unlike pip, uv reads a requirement's conditions as Windows would.
"$project/.venv/bin/uv" pip install --quiet --reinstall-package fedfit --python "$project/.venv/bin/python" \
    --python-version 3.11 --python-platform x86_64-pc-windows-msvc \
    --target "$root/env/Lib/site-packages" "$project[coordinator]"

# Wine 8 lacks this library, from which Rust's code takes its random numbers.
printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$root/prng.def"
ld -m i386pep --shared --entry 0 -o "$root/env/bcryptprimitives.dll" "$root/prng.def"

cat >"$root/wine" <<END
#!/bin/sh
export WINEPREFIX="$root/prefix" WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;mscoree=;mshtml=' PYTHONDONTWRITEBYTECODE=
export WINEPATH="$root/env/Library/bin"
exec wine "\$@"
END
printf '#!/bin/sh\nexec "%s/wine" "%s/env/python.exe" "$@"\n' "$root" "$root" >"$root/python"
chmod +x "$root/wine" "$root/python"
[ -d "$root/prefix" ] || "$root/wine" winecfg -v win10 </dev/null >/dev/null 2>&1
