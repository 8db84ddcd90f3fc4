"""The web server: the socket, the guards, the routes and the playground."""
