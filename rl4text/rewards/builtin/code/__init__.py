"""The `code` reward. `harness`, `remote` and `values` run inside the sandbox, and the rest outside."""
