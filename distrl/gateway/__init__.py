"""Who may use a run's ports: its owner on the same host, and holders of its key.

Each of a run's servers listens on a private Unix socket, and a `server.Gateway` holds its TCP port. A
`client.Dialer` is the other end. docs/security.md describes them for users.
"""
