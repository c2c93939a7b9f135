"""Checks the dependency direction between crates, and between the modules of each program.

Run it from the repository's root. docs/architecture.md shows the same layers as a diagram.
"""

import graphlib
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# From the lowest layer up. A crate may depend only on crates of lower layers.
CRATE_LAYERS = [
    {"nsq-allocator"},
    {"nsq-flags", "nsq-log", "nsq-memory", "nsq-metrics", "nsq-net", "nsq-protocol"},
    {"kube-nsq-client", "nsq-mirror", "nsq-settings"},
    {"nsq-api", "nsq-auth", "nsq-catalog", "nsq-load"},
    {"nsq-http", "nsq-peer"},
    {"nsq-diagnosis", "nsq-link", "nsq-queue", "nsq-replication"},
    {"nsq-lookup"},
    {"nsq-ui"},
    {"nsq-discovery"},
    {"nsqd", "nsq-operator", "nsqctl"},
]

# These crates must not depend on any of ASYNC_IO_CRATES.
SANS_IO_CRATES = {
    "nsq-auth",
    "nsq-catalog",
    "nsq-diagnosis",
    "nsq-log",
    "nsq-memory",
    "nsq-peer",
    "nsq-queue",
    "nsq-replication",
}
ASYNC_IO_CRATES = {"axum", "hyper", "mio", "nsq-net", "rustls", "socket2", "tokio"}

# From the lowest layer up. A listed module must not reach a module of a higher layer. No program
# may have an import cycle, whether its modules are listed or not.
MODULE_LAYERS = {
    "broker/nsqd": [
        {"config"},
        {"worker"},
        {"services"},
        {"broker"},
        {"host"},
        {"stats"},
        {"http", "peer", "tcp"},
        {"hub"},
        {"replication"},
        {"server"},
    ],
    "operator/controller": [],
    "operator/discovery": [],
    "operator/nsqctl": [{"context"}, {"commands", "utilities"}, {"cli"}],
}

Graph = dict[str, set[str]]


def read_crate_graph() -> Graph:
    """Returns the normal dependencies of each workspace crate outside tests/."""
    command = ["cargo", "metadata", "--format-version=1", "--no-deps"]
    packages: list[dict[str, Any]] = json.loads(subprocess.check_output(command))["packages"]
    return {
        package["name"]: {item["name"] for item in package["dependencies"] if not item["kind"]}
        for package in packages
        if not Path(package["manifest_path"]).is_relative_to(Path.cwd() / "tests")
    }


def read_module_graph(source_directory: Path) -> Graph:
    """Returns the top-level modules that each top-level module names in a `crate::` path."""
    modules = {path.stem for path in source_directory.iterdir()} - {"lib", "main"}
    root_source = "".join(path.read_text() for path in source_directory.glob("lib.rs"))
    # An item that the crate's root re-exports stands for the module that defines it.
    owners = {module: module for module in modules} | {
        name: module
        for module, names in re.findall(r"\buse (\w+)::([^;]+);", root_source)
        for name in re.findall(r"\w+", names)
        if module in modules and name not in modules
    }
    graph: Graph = {module: set() for module in modules}
    for path in source_directory.rglob("*.rs"):
        module = Path(path.relative_to(source_directory).parts[0]).stem
        if module not in modules or path.stem == "tests":
            continue
        source = re.sub(r"//.*", "", path.read_text().split("#[cfg(test)]\nmod tests {")[0])
        for imported in re.findall(r"\bcrate::(\{[^;]*\}|\w+)", source):
            names = re.findall(r"(?<![:\w])\w+", imported)
            graph[module] |= {owners[name] for name in names if name in owners} - {module}
    return graph


def find_reachable(graph: Graph, start: str) -> set[str]:
    """Returns the direct and transitive dependencies of `start`."""
    reachable: set[str] = set()
    pending = [start]
    while pending:
        dependencies = graph.get(pending.pop(), set()) - reachable
        reachable |= dependencies
        pending.extend(dependencies)
    return reachable


def index_layers(layers: list[set[str]]) -> dict[str, int]:
    """Maps each name to the index of its layer."""
    return {name: index for index, layer in enumerate(layers) for name in layer}


def check_crates() -> Iterator[str]:
    """Yields each violation of CRATE_LAYERS and SANS_IO_CRATES."""
    graph, layer_indexes = read_crate_graph(), index_layers(CRATE_LAYERS)
    for crate in graph.keys() ^ layer_indexes.keys():
        yield f"crate {crate} must be in both the workspace and CRATE_LAYERS"
    for crate in graph.keys() & layer_indexes.keys():
        for dependency in graph[crate] & layer_indexes.keys():
            if layer_indexes[dependency] >= layer_indexes[crate]:
                yield f"crate {crate} depends on {dependency}, which is not in a lower layer"
    for crate in SANS_IO_CRATES:
        for dependency in graph[crate] & ASYNC_IO_CRATES:
            yield f"crate {crate} must do no network I/O, but depends on {dependency}"


def check_modules(crate_directory: str, layers: list[set[str]]) -> Iterator[str]:
    """Yields an import cycle, if there is one, and each violation of `layers`."""
    graph, layer_indexes = read_module_graph(Path(crate_directory, "src")), index_layers(layers)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"{crate_directory}: import cycle {' -> '.join(reversed(error.args[1]))}"
    for module, layer_index in layer_indexes.items():
        if module not in graph:
            yield f"{crate_directory}: module {module} of MODULE_LAYERS does not exist"
        for dependency in find_reachable(graph, module):
            if layer_indexes.get(dependency, 0) > layer_index:
                yield f"{crate_directory}: module {module} depends on {dependency}, a higher layer"


if __name__ == "__main__":
    violations = list(check_crates())
    for directory, module_layers in MODULE_LAYERS.items():
        violations.extend(check_modules(directory, module_layers))
    sys.exit("\n".join(sorted(violations)) or None)
