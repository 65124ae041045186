"""The `morphreg` command for auditors. Its modules are not a public interface."""
