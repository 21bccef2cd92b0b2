"""Small models that export badly. truecast never sees the probes that judge it here."""

import importlib.util
import sys
from pathlib import Path

import pytest
from support import assert_gives_answers

import truecast

CASES = sorted((Path(__file__).parent / "cases").glob("*.py"))


def load_case(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    case = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    return case


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case_is_right_on_its_own_probes(path, tmp_path):
    case = load_case(path)
    bundle = truecast.export(case.build(), case.example(), out=tmp_path, dynamic=case.DYNAMIC)
    assert_gives_answers(bundle, case.build().eval(), [case.example(), *case.probes()])
