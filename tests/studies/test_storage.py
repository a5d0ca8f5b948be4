import dataclasses
from pathlib import Path

import numpy as np
import pytest

import phasejax as pj
from tests.certify import exact


@pytest.mark.parametrize("options", [{}, {"mixed": True, "horizon": 2}, {"horizon": 0}])
def test_a_certificate_is_rechecked_from_its_folder_alone(tmp_path, options):
    graph = exact.random_game(5)
    if options:
        options = options | {"levels": exact.random_levels(graph, 0), "radius": np.full(graph.num_rows, 0.01)}
    certificate = pj.certify.solve(graph, 1.0, **options)
    pj.save(tmp_path, certificate)
    loaded = pj.load(tmp_path)
    assert pj.certify.validate(loaded.graph, loaded).status == "certified"
    for name in {field.name for field in dataclasses.fields(loaded)} - {"graph"}:
        np.testing.assert_array_equal(getattr(loaded, name), getattr(certificate, name), strict=True)


def test_a_graph_keeps_its_hash_and_binding(tmp_path):
    graph = pj.envs.Chicken().graph(1)
    pj.save(tmp_path, graph)
    assert (pj.load(tmp_path).hash, pj.load(tmp_path).binding) == (graph.hash, graph.binding)


def test_the_first_format_still_opens():
    certificate = pj.load(Path(__file__).parent / "saved" / "certificate-1")
    assert pj.certify.validate(certificate.graph, certificate).status == "certified"
    assert certificate.demand == pytest.approx(0.06)


def test_what_cannot_be_saved_is_named(tmp_path):
    with pytest.raises(TypeError, match="a dict cannot be saved"):
        pj.save(tmp_path, {})
    with pytest.raises(TypeError, match="path first"):
        pj.save({}, tmp_path)
