import textwrap

import pytest

from trainmark.suites.file import SuiteOverrides, read_suite


@pytest.fixture
def suite_file(tmp_path):
    def suite_file(text):
        (tmp_path / "nightly.yaml").write_text(textwrap.dedent(text).lstrip("\n"))
        return tmp_path / "nightly.yaml"

    return suite_file


@pytest.fixture
def specs(suite_file):
    def specs(text, **request):
        suite = read_suite(str(suite_file(text)), SuiteOverrides(**request))
        return [entry.spec for entry in suite.entries]

    return specs
