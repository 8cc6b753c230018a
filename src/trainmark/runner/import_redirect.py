"""The `sitecustomize` of every Python under --commit: it runs no code from the work tree.

An editable install or PYTHONPATH would otherwise have every commit measure the same code. This
file is copied beside `folders.json` and runs in the user's own Python, 3.8 or newer.
"""

import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

_SITE_FOLDERS = {"site-packages", "dist-packages"}


class RedirectingFinder:
    def __init__(self, work_tree: str, checkout: str) -> None:
        self._work_tree, self._checkout = Path(work_tree), Path(checkout)
        prefixes = (Path(each).resolve() for each in (sys.prefix, sys.base_prefix))
        self._exempt = {self._checkout, *(p for p in prefixes if self._work_tree in p.parents)}
        self._copied_files = functools.lru_cache(None)(self._installed_from_work_tree)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.partition(".")[0] == "trainmark":  # which measures, and is not measured
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if not (spec and spec.has_location and spec.origin):
            return spec
        file = Path(spec.origin).resolve()
        if site := next((each for each in file.parents if each.name in _SITE_FOLDERS), None):
            if file in self._copied_files(site):
                # Not an ImportError, which the program might catch.
                raise SystemExit(
                    f"--commit: {name} is a copy that was installed from {self._work_tree}, so it "
                    "is not this commit's. Use `--with .`, or install it with `pip install -e`."
                )
            return spec
        if self._work_tree not in file.parents or not self._exempt.isdisjoint(file.parents):
            return spec
        own = self._checkout / file.relative_to(self._work_tree)
        if not own.is_file() or self._checkout not in own.resolve().parents:
            message = f"--commit: {file} is not in this commit. If it is built, use `--with .`."
            raise ModuleNotFoundError(message, name=name)
        return importlib.util.spec_from_file_location(name, own)

    def refuse_work_tree_scripts(self, arguments: "list[str]") -> None:
        """Among all arguments, since a launcher such as cProfile runs one without an import."""
        for word in arguments[:1] + [each for each in arguments[1:] if each.endswith(".py")]:
            if not os.path.isfile(word):  # noqa: PTH113 (it takes any text)
                continue
            file = Path(word).resolve()
            if self._work_tree not in file.parents or not self._exempt.isdisjoint(file.parents):
                continue
            name = file.relative_to(self._work_tree)
            own = self._checkout / name
            is_tracked = own.is_file() and self._checkout in own.resolve().parents
            if is_tracked or (file.suffix == ".py" and _SITE_FOLDERS.isdisjoint(name.parts)):
                message = (
                    f"--commit: {file} is in your work tree, so it is not this commit's. "
                    "Name it by a relative path, and do not change to the repository's own path."
                )
                print(message, file=sys.stderr, flush=True)
                os._exit(1)  # Python would bury a SystemExit from here under a fatal error

    def _installed_from_work_tree(self, site: Path) -> "set[Path]":
        files: set[Path] = set()
        for record in site.glob("*.dist-info/direct_url.json"):
            origin = json.loads(record.read_bytes())
            source = Path(unquote(urlparse(origin["url"]).path)).resolve()
            places = {source, *source.parents}
            is_copy = "dir_info" in origin and not origin["dir_info"].get("editable")
            if is_copy and self._work_tree in places and self._checkout not in places:
                rows = record.with_name("RECORD").read_text("utf-8").splitlines()
                files.update(site / row.rsplit(",", 2)[0] for row in rows)
        return files


def _install() -> None:
    here = Path(__file__).parent
    sys.path[:] = [each for each in sys.path if each != str(here)]
    # Python loads only the first `sitecustomize`, and the user's may add finders.
    hidden = importlib.machinery.PathFinder.find_spec(__name__)
    try:
        if hidden and hidden.loader:
            hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
    finally:
        finder = RedirectingFinder(*json.loads((here / "folders.json").read_bytes()))
        sys.meta_path.insert(0, finder)
        finder.refuse_work_tree_scripts(getattr(sys, "argv", []))


if __name__ == "sitecustomize":
    _install()
