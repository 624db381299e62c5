"""Pure functions from a RoutedModel to the objects that serve it."""
