"""Turns each RoutedModel into workers, routers, NATS and a Service."""
