package kvstore

// Config describes a store. The zero Config is a synchronous store without an optimizer.
type Config struct {
	Mode      Mode
	Optimizer Optimizer // of the keys that name none

	// Staleness bounds how many pushes of other workers may come between a worker's pull and its push. A
	// gradient that is older is dropped; each block of a value is judged separately. It is for Async, and 0 is no bound.
	Staleness int

	// GeoSteps is how many steps a worker takes on its own in Geo mode. 0 is 8.
	GeoSteps int

	// Compression applies to the gradients of dense float32 keys.
	Compression Compression

	// Threshold has TwoBit send each element as this, its negative or 0. With 0, it follows the gradient.
	Threshold float64

	// Checkpoints is a folder that all servers share or, without servers, all workers. CheckpointEvery has a
	// checkpoint taken after every so many steps, when the next begins; the third failure in a row fails the store.
	Checkpoints     string
	CheckpointEvery int

	// Servers has the HOST:PORT of each server, and Token their secret. The defaults are TUTTI_SERVERS and
	// TUTTI_TOKEN. An empty slice that is not nil means no servers.
	Servers []string
	Token   string

	// Replicas is on how many servers each shard is kept: 1 or 2. The default is TUTTI_REPLICAS, or else 1. With
	// --restarts, tutti run and tutti kube set that to 2.
	Replicas int
}

// A Mode says when a push takes effect.
type Mode uint8

// The modes. Async and Geo need servers, and an optimizer.
const (
	Sync  Mode = iota // once all workers have pushed; each run gives the same bits
	Async             // when it arrives
	Geo               // at once on the worker's own copy, whose moves are averaged every few steps
)

// Compression is a way to send fewer bits of a gradient. The worker adds what they leave out to its next one.
// TwoBit and OneBit choose a magnitude for each 1,024 elements, and a NaN spoils only its own weight. Without servers,
// every worker receives every encoded gradient, which pays only with few workers.
type Compression uint8

// The compressions. The zero Compression is none.
const (
	Float16  Compression = iota + 1 // the nearest such number
	BFloat16                        // likewise
	TwoBit                          // a magnitude, its negative, or 0
	OneBit                          // the sign
)

// A Table maps 64-bit ids to rows of float32. A row is made on first use, with a value that depends on Seed
// and its id alone. A push steps only its own rows, and Adam's correction counts the table's pushes, as SparseAdam's does.
//
// An id that awaits admission costs 16 bytes and a slot in the index; in Geo mode, those of GeoSteps pushes may exceed
// Limit. In a synchronous store, each worker's new ids count separately until the round ends, and a push that does not fit
// is refused on all workers; if their batches hold different keys, the store fails. With several workers, a pull from a
// full table returns first values and makes no rows.
type Table struct {
	Width   int // of a row
	Seed    uint64
	Uniform float64 // a new row is uniform between this and its negative,
	Normal  float64 // or normal with this standard deviation, or else zero

	Admit int // an id gets a row once it has been pushed so many times; until then it keeps its first value
	Evict int // a row is removed after so many pushes of the table without it; 0 is never
	Limit int // bytes on each server; a call that needs more gets an error. 0 is what the host has free

	Optimizer Optimizer // in place of the store's
}
