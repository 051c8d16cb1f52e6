"""No module imports itself by way of others, even for types alone or inside a function."""

import graphlib

import grimp


def test_no_import_runs_in_a_circle():
    graph = grimp.build_graph("paddle_pp_passes", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "paddle_pp_passes.pipeline" in imports["paddle_pp_passes"]  # For types alone.
    assert (
        "paddle_pp_passes.runtime.paddle_version" in imports["paddle_pp_passes"]
    )  # In a function.
    graphlib.TopologicalSorter(imports).prepare()  # Raises, and names a circle.
