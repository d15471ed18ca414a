"""Connections and limits, for any route. It is handed a `Backend`, and knows no engine."""
