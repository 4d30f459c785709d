"""The version of this code. An editable install's metadata may be older, and runs record this."""

VERSION = "0.3.0"
