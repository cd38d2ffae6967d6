"""Tiny wheels, for histories that no real package has."""

import zipfile


def build_wheel(folder, name, version, source="", requires=(), tag="py3-none-any", module=None):
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        f"{module or name.replace('-', '_')}/__init__.py": f"VERSION = {version!r}\n{source}\n",
        f"{stem}.dist-info/METADATA": "\n".join(
            metadata + [f"Requires-Dist: {r}" for r in requires]
        ),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{stem}.dist-info/RECORD": "",
    }
    path = folder / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for file, text in files.items():
            archive.writestr(zipfile.ZipInfo(file), text)
    return path


def build_history(folder, states, name="compiler"):
    """Releases 1.0, 1.1 and so on, each with a letter as its STATE. With x it does not import."""
    for minor, state in enumerate(states):
        source = "raise ImportError('libold.so is gone')" if state == "x" else f"STATE = {state!r}"
        build_wheel(folder, name, f"1.{minor}", source)
