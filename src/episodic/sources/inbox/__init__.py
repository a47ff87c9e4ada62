"""Feeding one buffer from many processes.

actor:    Writer -> Outbox (a small Buffer, which checks each step) -> Message -> a channel
learner:  the channel -> Receiver -> the ring of an ordinary Buffer

`Inbox` uses a `Mailbox` as the channel. The shards on Ray use remote calls.
"""
