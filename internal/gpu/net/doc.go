// Package net relays GPU calls: their data passes through pinned memory, in pieces, to the host's own calls.
package net
