# The everyday checks. None needs root; docs/contributing.md lists the tools that they need.

set shell := ["bash", "-euo", "pipefail", "-c"]

# Run every check below
check: lint lint-scripts lint-dependencies lint-chart doc test check-generated

# Format the Rust and Python code
format:
    cargo fmt --all
    ruff format --no-cache --line-length 100 --exclude '*.md'

# Check the Rust code's format, layering and lints
lint:
    cargo fmt --all --check
    python3 -B tests/layering/check_layering.py
    cargo clippy --locked --workspace --all-targets -- -D warnings

# Check the shell and Python scripts
lint-scripts:
    git grep -lz '^#!/usr/bin/env bash$' | xargs -0 shellcheck
    ruff check --no-cache --extend-select ANN,B,I,UP --line-length 100
    ruff format --no-cache --check --line-length 100 --exclude '*.md'

# Check the dependencies' licences, versions and sources
lint-dependencies:
    cargo deny --locked check --deny warnings licenses bans sources

# Check the Helm chart
lint-chart:
    helm lint --strict charts/kube-nsq

# Build the API documentation, private items included, and fail on any warning
doc:
    RUSTDOCFLAGS='-D warnings' cargo doc --locked --workspace --no-deps --document-private-items

# Run the Rust tests; arguments go to `cargo test`
test *arguments:
    cargo test --locked {{ arguments }}

# Regenerate the CRDs, the plain manifests and the reference pages
generate:
    deploy/generate
    UPDATE_DOCS=1 cargo test --locked -p nsqd --lib

# Fail if the CRDs, the plain manifests or docs/resources.md are out of date
check-generated:
    deploy/generate --check
