"""The `.nic` container, which docs/format.md specifies."""
