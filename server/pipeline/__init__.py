"""From a job to engine requests, and from their events to token records. It knows no dialect and no HTTP."""
