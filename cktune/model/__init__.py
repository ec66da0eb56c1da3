"""Plain data: types, problems, kernel keys, architectures, launch plans and records."""
