"""QueryService, which answers the queries of the commands, the HTTP server and replicas."""
