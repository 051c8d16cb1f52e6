"""No module imports itself by way of others, even for types alone or inside a function."""

import graphlib

import grimp


def test_no_import_runs_in_a_circle():
    graph = grimp.build_graph("paddle_pp_passes", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    # The root has one import for types alone, and one in a function.
    for name in ("pipeline", "runtime.paddle_version"):
        assert f"paddle_pp_passes.{name}" in imports["paddle_pp_passes"]
    graphlib.TopologicalSorter(imports).prepare()  # Raises, and names a circle.
