package gpu

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/driver"
)

// A party stands in for the board of a team or a pair whose GPUs are those of one server. Each rank sends its part of
// a pass there, in one message that it does not wait for. The server matches the parts, and launches the kernels.
type party struct {
	driver.Group
	ranks   []int // of a team's mates, or a pair's peer
	pair    bool
	failed  atomic.Bool
	numbers map[route]uint64 // of a pair's latest messages; under the session's lock
}

var errNotServed = errors.New("a kernel on a GPU server cannot reach this host's memory, which queues and channels need; " +
	"run the program on the host of its GPU")

// join makes this rank a member of the party of these offers, which all its members give in the same order.
func (s *session) join(ranks []int, pair bool, offers ...offer) (_ *party, err error) {
	name := sha256.New()
	name.Write(buffer.Raw([]bool{pair}))
	for _, o := range offers {
		name.Write(o.card.process.id[:])
		name.Write(buffer.Raw([]uint64{uint64(o.card.ordinal), o.key}))
	}
	p := &party{ranks: ranks, pair: pair, numbers: map[route]uint64{}}
	if p.Group, err = s.device.server.Join([16]byte(name.Sum(nil)), func(why *driver.Cancellation) { s.cancelled(p, why) }); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.parties = append(s.parties, p)
	return p, nil
}

// joinParty follows enlist.
func (t *team) joinParty(offers []offer) (err error) {
	var ranks []int
	for _, m := range t.mates {
		ranks = append(ranks, m.rank)
	}
	t.session.warnOfSeparateJobs(offers)
	t.party, err = t.session.join(ranks, false, offers[ranks[0]])
	return err
}

// warnOfSeparateJobs speaks up, on the first rank of a GPU, if another rank uses that GPU through another worker.
func (s *session) warnOfSeparateJobs(offers []offer) {
	mine := &s.device.card
	sharesGPU := func(o offer) bool { return o.card.gpu == mine.gpu && o.card.worker != [16]byte{} }
	other := slices.IndexFunc(offers, func(o offer) bool { return sharesGPU(o) && o.card.worker != mine.worker })
	if other >= 0 && slices.IndexFunc(offers, sharesGPU) == s.comm.Rank() {
		s.comm.Config().Log.Warn(fmt.Sprintf("tutti: ranks %d and %d use %v as separate jobs, so their data crosses the network; "+
			"give all ranks one server, and one secret in TUTTI_GPU_JOB", s.comm.Rank(), other, s.device))
	}
}

// pairOnServer is formPair for a rank whose GPU is a server's.
func (s *session) pairOnServer(ctx context.Context, peer int, result *pairing) error {
	mine := offer{card: s.device.card, key: s.gate.Key}
	theirs, err := swap(ctx, s.control, peer, mine)
	if err != nil {
		return err
	}
	able := s.sharesServer(&theirs)
	if peerAble, err := swap(ctx, s.control, peer, able); err != nil || !able || !peerAble {
		return err
	}
	if peer < s.comm.Rank() {
		mine, theirs = theirs, mine
	}
	p, err := s.join([]int{peer}, true, mine, theirs)
	s.mu.Lock()
	defer s.mu.Unlock()
	result.party = p
	return err
}

func (s *session) sharesServer(o *offer) bool {
	return o.card.worker == s.device.server.Worker() && s.device.driver.Reach(o.card.ordinal) == nil
}

func (s *session) partyWith(peer int) *party {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.pairings[peer]; p != nil {
		return p.party
	}
	return nil
}

func rangeOf(r region) driver.Range { return driver.Range{Addr: r.addr, Bytes: r.bytes} }

// meet is run for a team with a party.
func (t *team) meet(l *lane, sig signature, p *pass, dst, src region) {
	t.passes++
	part := driver.Part{
		Group: t.party.ID(), Number: t.passes, Member: t.me, Members: len(t.mates),
		Signature: buffer.Raw([]signature{sig}), Dst: rangeOf(dst), Src: rangeOf(src),
	}
	if t.me == 0 {
		for i := range t.mates {
			t.dst[i] = operand{driver.Ptr(i+1) << mateShift, everything}
			t.src[i] = t.dst[i]
		}
		part.In, part.Out, part.Op, part.Divide = p.spec.In, p.spec.Out, p.spec.Op, p.spec.Divide
		t.addMoves((*moves)(&part.Moves), p, p.window, 1)
	}
	l.meet([]driver.Part{part})
}

func (l *lane) meet(parts []driver.Part) {
	if len(parts) > 0 && l.flush() {
		l.check(l.session.device.server.Meet(l.stream.handle, parts))
	}
}

// moves takes the moves of a pass whose addresses only name a mate, from the bit mateShift up, and an offset.
type moves []driver.Move

const mateShift = 56

func (m *moves) Add(dsts, srcs []driver.Ptr, count int) {
	split := func(addrs []driver.Ptr) (mates uint32, offset int) {
		for _, p := range addrs {
			mates, offset = mates|1<<(p>>mateShift-1), int(p&(1<<mateShift-1))
		}
		return mates, offset
	}
	move := driver.Move{Count: count}
	move.Dsts, move.DstAt = split(dsts)
	move.Srcs, move.SrcAt = split(srcs)
	if count > 0 {
		*m = append(*m, move)
	}
}

// A slip is the signature of a message. Its sender is member 0, and its receiver member 1.
type slip struct{ count, typ, tag, from int }

// part returns this rank's part of a message within a pair.
func (s *session) part(p *party, t transfer) driver.Part {
	s.mu.Lock()
	p.numbers[t.route]++
	part := driver.Part{Group: p.ID(), Channel: uint64(t.tag) << 1, Number: p.numbers[t.route], Members: 2}
	s.mu.Unlock()
	from, to := s.comm.Rank(), t.peer
	if t.send {
		part.Src, part.In, part.Out = rangeOf(t.region), elem.Uint8, elem.Uint8
		part.Moves = []driver.Move{{Dsts: 1 << 1, Srcs: 1 << 0, Count: t.bytes}}
	} else {
		part.Dst, part.Member, from, to = rangeOf(t.region), 1, to, from
	}
	if from > to {
		part.Channel |= 1
	}
	signed := slip{t.count, int(t.typ), t.tag, from}
	if t.count == 0 {
		signed.typ = int(elem.Uint8)
	}
	part.Signature = buffer.Raw([]slip{signed})
	return part
}

// cancelled hears from the server that a party's passes no longer run. It must not wait.
func (s *session) cancelled(p *party, why *driver.Cancellation) {
	p.failed.Store(true)
	a, b := why.Members[0], why.Members[1]
	if x, y, ok := decodeBoth[signature](why); ok && !p.pair && max(a, b) < len(p.ranks) {
		if a > b {
			a, b, x, y = b, a, y, x
		}
		s.comm.Mismatch(p.ranks[a], x.String(), p.ranks[b], y.String())
	} else if x, y, ok := decodeBoth[slip](why); ok && p.pair {
		if a != 0 {
			x, y = y, x
		}
		sent, received := end{payload{count: x.count, typ: elem.Type(x.typ)}, x.tag, true}, end{payload{count: y.count, typ: elem.Type(y.typ)}, y.tag, false}
		s.comm.Mismatch(x.from, sent.String(), s.comm.Rank()+p.ranks[0]-x.from, received.String())
	} else { // the cause is usually on its way
		time.AfterFunc(grace, func() { s.comm.Fail(errGivenUp) })
	}
}

func decodeBoth[T any](why *driver.Cancellation) (x, y T, ok bool) {
	both := make([]T, 2)
	ok = len(why.Signatures[0]) == sizeOf[T]() && len(why.Signatures[1]) == sizeOf[T]()
	copy(buffer.Raw(both), slices.Concat(why.Signatures[:]...))
	return both[0], both[1], ok
}

// late appends the ranks for which this one's streams wait, unless they are there.
func (p *party) late(ranks []int) []int {
	for members := p.Late(); members != 0; members &= members - 1 {
		if rank := p.ranks[min(bits.TrailingZeros32(members), len(p.ranks)-1)]; !slices.Contains(ranks, rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}
