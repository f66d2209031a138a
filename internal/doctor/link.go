package doctor

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/bridge"
)

const (
	// maxRounds bounds the time in a large job. Up to 16 hosts, it lets every pair meet.
	maxRounds = 15
	// A transfer is doubled until it takes this long, or is this large.
	longEnough = 100 * time.Millisecond
	maxBytes   = 32 << 20
)

// A link is one direction between two ranks.
type link struct {
	From, To  int
	Transport string
	Latency   time.Duration // half of a round trip
	Bandwidth float64       // bytes a second
}

// opponent returns whom the i'th of n meets in a round of a tournament, which is n or more if it sits the round out.
// Everybody meets everybody in the first n-1 rounds, or n if that is odd.
func opponent(i, n, round int) int {
	last := n - 1 + n%2 // stands still, while the others go round in a circle
	switch other := (2*round + last - i) % last; {
	case i == last:
		return round
	case other == i:
		return last
	default:
		return other
	}
}

// measureLinks returns the links that start at this rank. No host is in two measurements at once.
func measureLinks(ctx context.Context, comm *tutti.Comm, speakers []int) (links []link, err error) {
	n, self := len(speakers), slices.Index(speakers, comm.Rank())
	p := pair{ctx: ctx, comm: comm}
	if self >= 0 && n > 1 {
		p.data = make([]byte, maxBytes)
	}
	for round := range min(n-1+n%2, maxRounds) {
		if err := comm.Barrier(ctx); err != nil {
			return nil, err
		}
		if self < 0 || opponent(self, n, round) >= n {
			continue
		}
		if p.peer = speakers[opponent(self, n, round)]; p.peer < comm.Rank() {
			p.answer()
		}
		if links = append(links, p.measure()); p.peer > comm.Rank() {
			p.answer()
		}
		if p.err != nil {
			return nil, p.err
		}
	}
	return links, nil
}

// pair is one side of a measurement. One side asks, with a size and then that many bytes, and the other answers each
// time with the size. After the first error, nothing more is sent.
type pair struct {
	ctx  context.Context
	comm *tutti.Comm
	peer int
	data []byte
	size [1]int // negative at the end
	err  error
}

func (p *pair) send(b tutti.Buffer) {
	if p.err == nil {
		p.err = p.comm.Send(p.ctx, b, p.peer, 0)
	}
}

func (p *pair) receive(b tutti.Buffer) {
	if p.err == nil {
		p.err = p.comm.Recv(p.ctx, b, p.peer, 0)
	}
}

func (p *pair) answer() {
	size := tutti.Of(p.size[:])
	for p.receive(size); p.err == nil && p.size[0] >= 0; p.receive(size) {
		if p.size[0] > 0 {
			p.receive(tutti.Of(p.data[:min(p.size[0], maxBytes)]))
		}
		p.send(size)
	}
}

// ask returns the shortest time of some transfers. The others say more of how busy the hosts are than of the link.
func (p *pair) ask(bytes, repeats int) time.Duration {
	size, best := tutti.Of(p.size[:]), time.Duration(math.MaxInt64)
	for range repeats {
		start := time.Now()
		p.size[0] = bytes
		if p.send(size); bytes > 0 {
			p.send(tutti.Of(p.data[:bytes]))
		}
		p.receive(size)
		best = min(best, max(time.Since(start), 2*time.Nanosecond))
	}
	return best
}

func (p *pair) measure() link {
	trip := p.ask(0, 100)
	bytes := 256 << 10
	for bytes < maxBytes && p.ask(bytes, 1) < longEnough+4*trip {
		bytes *= 2
	}
	transfer := p.ask(bytes, 3)
	p.size[0] = -1
	p.send(tutti.Of(p.size[:]))
	return link{
		From: p.comm.Rank(), To: p.peer, Transport: bridge.Engine(p.comm).TransportTo(p.peer),
		Latency: trip / 2, Bandwidth: float64(bytes) / transfer.Seconds(),
	}
}
