"""The pytest plugin. Every pytest session loads it, so it imports the rest only when used."""

from __future__ import annotations  # pytest 6 has none of the types

import functools
import re
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from trainmark.pytest_plugin.bench import Bench, Session

_MARKERS = (
    "cpu_only: trainmark runs on the CPU, and skips images whose framework has a GPU",
    "gpu_only: trainmark runs on the GPU, and skips where the framework has none",
    "framework_version(name, versions): trainmark runs this framework, and skips other versions",
    "images(*names): trainmark runs in each of these container images",
)
_USES_FIXTURE = re.compile(rb"def \w+\((?:[^)]*,)?\s*trainmark\s*[,:)]")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("trainmark")
    group.addoption(
        "--trainmark-image",
        action="append",
        default=[],
        metavar="IMAGE",
        help="Run each trainmark test in this container image. Repeatable.",
    )
    group.addoption("--trainmark-results", metavar="DIR", help="The store for trainmark's runs.")


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "trainmark_image" not in metafunc.fixturenames:
        return
    test = metafunc.definition
    if any("trainmark_image" in str(each.args[:1]) for each in test.iter_markers("parametrize")):
        return
    marker = test.get_closest_marker("images")
    images = marker.args if marker else metafunc.config.getoption("trainmark_image")
    # Or an unset variable would test this machine in the image's name.
    if (marker and not images) or not all(isinstance(each, str) and each for each in images):
        pytest.fail(f"{test.name}: expected names of images, not {images!r}.", pytrace=False)
    if images:
        metafunc.parametrize("trainmark_image", images)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)  # to see the outcome after xfail
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any]:
    report = (yield).get_result()
    if report.failed and "trainmark" in getattr(item, "fixturenames", ()):
        _session(item.config).record_failure(call.excinfo.value if call.excinfo else None)


def pytest_exception_interact(node: pytest.Item | pytest.Collector) -> None:
    """A file that cannot be imported has no tests to ask, so its text must tell."""
    if isinstance(node, pytest.Module) and _USES_FIXTURE.search(node.fspath.read_binary()):
        _session(node.config).record_failure(None)


@functools.cache
def _session(config: pytest.Config) -> Session:
    from trainmark.pytest_plugin.bench import Session

    return Session(config.getoption("trainmark_results"), config.invocation_params.dir)


@pytest.fixture
def trainmark_image() -> str | None:
    """The container image that this test runs in."""
    return None


@pytest.fixture(scope="session")
def _trainmark_session(pytestconfig: pytest.Config) -> Iterator[Session]:
    from trainmark.runner.cloud import sharing_instances

    with sharing_instances():
        yield _session(pytestconfig)


@pytest.fixture
def trainmark(
    request: pytest.FixtureRequest, trainmark_image: str | None, _trainmark_session: Session
) -> Bench:
    """Runs benchmarks and programs, and judges them: `run`, `watch` and `check`."""
    from trainmark.pytest_plugin.bench import Bench

    return Bench(_trainmark_session, request.node, trainmark_image)
