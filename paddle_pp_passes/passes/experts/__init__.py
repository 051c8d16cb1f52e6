"""Routed experts: found by dataflow, and made one dispatch, grouped products and one combine."""
