"""Beyond one engine: the event stream, routing, hand-off and metrics."""
