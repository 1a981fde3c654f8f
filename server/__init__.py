"""The parameter server: shards and the coordinator, as state machines with no sockets or clock."""
