"""The version. The package's metadata, `--version` and the manifests all read it here."""

__version__ = "0.2.0"
