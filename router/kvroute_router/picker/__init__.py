"""A front end for gateways: Envoy asks over ext_proc which worker gets each request."""
