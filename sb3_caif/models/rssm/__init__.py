"""The paper's recurrent state-space model, with its representations and utilities."""
