"""Mutual TLS between the coordinator and its owner's machines. docs/security.md has the protocol."""
