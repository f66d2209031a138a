package job

import (
	"slices"

	"github.com/tutti/tutti/internal/job/wire"
)

// keptBroadcasts is how many broadcasts are sent again on a new link, in case the survivors were not connected
// when they first went round.
const keptBroadcasts = 16

type broadcasts struct {
	sentBroadcasts   uint64
	seenBroadcasts   map[int]*sequence // by origin
	recentBroadcasts [][]byte
}

// A sequence is a set of numbers that arrive nearly in order, from 1.
type sequence struct {
	all   uint64 // it holds all up to this one
	ahead map[uint64]bool
}

// add adds n, and reports whether it is new.
func (s *sequence) add(n uint64) bool {
	if n <= s.all || s.ahead[n] {
		return false
	}
	for s.ahead[n] = true; s.ahead[s.all+1]; s.all++ {
		delete(s.ahead, s.all+1)
	}
	return true
}

// Broadcast sends msg, of up to MaxMessage bytes, once to the Handler of every other live rank. It never
// blocks. Unless the sockets are full, msg is on its way even if the process exits at once.
func (j *Job) Broadcast(msg []byte) {
	checkLength(msg)
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.active() {
		j.sentBroadcasts++
		j.forward(nil, wire.Message{msgBroadcast}.Int(j.Rank()).Uint64(j.sentBroadcasts).Bytes(msg))
	}
}

func (j *Job) forward(from *peer, frame []byte) {
	j.recentBroadcasts = append(j.recentBroadcasts, frame)
	if len(j.recentBroadcasts) > keptBroadcasts {
		j.recentBroadcasts = slices.Delete(j.recentBroadcasts, 0, 1)
	}
	for _, p := range j.peers {
		if p != from && p.attached > 0 && !j.ignores(p.rank) {
			p.enqueue(frame)
		}
	}
}

func (j *Job) receiveBroadcast(from *peer, frame []byte) error {
	r := wire.NewReader(frame[1:])
	origin, number, msg := r.Int(j.Size()-1), r.Uint64(), r.Bytes(MaxMessage)
	if err := r.End(); err != nil || origin == j.Rank() || j.ignores(origin) {
		return err
	}
	if j.seenBroadcasts == nil {
		j.seenBroadcasts = map[int]*sequence{}
	}
	if j.seenBroadcasts[origin] == nil {
		j.seenBroadcasts[origin] = &sequence{ahead: map[uint64]bool{}}
	}
	if j.seenBroadcasts[origin].add(number) {
		j.forward(from, frame)
		j.deliver(func() { j.handler.Message(origin, slices.Clone(msg)) })
	}
	return nil
}
