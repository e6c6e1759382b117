"""The import layers leave out imports for types alone, and circles within a layer."""

from graphlib import TopologicalSorter

import grimp

PACKAGES = ["banditfleet", *(f"banditfleet_{n}" for n in ("agent", "broker", "core", "machines"))]


def test_no_module_is_in_an_import_circle():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "banditfleet.tasks.fleet.summary" in imports["banditfleet.result"]  # for types alone
    TopologicalSorter(imports).prepare()  # raises CycleError, which names the circle
