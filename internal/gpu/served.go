package gpu

import (
	"context"
	"crypto/sha256"
	"fmt"
	"math/bits"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/net"
	"github.com/tutti/tutti/internal/gpu/stream"
	"github.com/tutti/tutti/internal/plan"
)

// A serverGroup stands in for the control block of a team or a pair whose GPUs are those of one server. Each rank sends
// its part of a pass there, in one message that it does not wait for. The server matches the parts, and launches the
// kernels.
type serverGroup struct {
	driver.Group
	ranks   []int // of a team's local ranks, or a pair's peer
	pair    bool
	failed  atomic.Bool
	numbers map[coll.Route]uint64 // of a pair's latest messages; under the session's lock
}

// join makes this rank a member of the server group of these ranks, which all its members give in the same order.
func (s *Session) join(ranks []int, pair bool, peerInfos ...peerInfo) (_ *serverGroup, err error) {
	name := sha256.New()
	name.Write(buffer.Raw([]bool{pair}))
	for _, o := range peerInfos {
		name.Write(o.Identity.Process.ID[:])
		name.Write(buffer.Raw([]uint64{uint64(o.Identity.Ordinal), o.Key}))
	}
	p := &serverGroup{ranks: ranks, pair: pair, numbers: map[coll.Route]uint64{}}
	if p.Group, err = s.Device.Server.Join([16]byte(name.Sum(nil)), func(why *driver.Cancellation) { s.cancelled(p, why) }); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.serverGroups = append(s.serverGroups, p)
	return p, nil
}

// joinServerGroup follows enlist.
func (t *team) joinServerGroup(peerInfos []peerInfo) (err error) {
	var ranks []int
	for _, m := range t.LocalRanks {
		ranks = append(ranks, m.Rank)
	}
	t.session.warnOfSeparateJobs(peerInfos)
	t.serverGroup, err = t.session.join(ranks, false, peerInfos[ranks[0]])
	return err
}

// warnOfSeparateJobs speaks up, on the first rank of a GPU, if another rank uses that GPU through another worker.
func (s *Session) warnOfSeparateJobs(peerInfos []peerInfo) {
	mine := &s.Device.Identity
	sharesGPU := func(o peerInfo) bool { return o.Identity.GPU == mine.GPU && o.Identity.Worker != [16]byte{} }
	other := slices.IndexFunc(peerInfos, func(o peerInfo) bool { return sharesGPU(o) && o.Identity.Worker != mine.Worker })
	if other >= 0 && slices.IndexFunc(peerInfos, sharesGPU) == s.Comm.Rank() {
		s.Comm.Config().Log.Warn(fmt.Sprintf("tutti: ranks %d and %d use %v as separate jobs, so their data crosses the network; "+
			"give all ranks one server, and one secret in TUTTI_GPU_JOB", s.Comm.Rank(), other, s.Device))
	}
}

// pairOnServer is formPair for a rank whose GPU is a server's.
func (s *Session) pairOnServer(ctx context.Context, peer int, result *pairing) error {
	mine := peerInfo{Address: s.Address()}
	theirs, err := net.Swap(ctx, s.Control, peer, mine)
	if err != nil {
		return err
	}
	able := s.sharesServer(&theirs)
	if peerAble, err := net.Swap(ctx, s.Control, peer, able); err != nil || !able || !peerAble {
		return err
	}
	if peer < s.Comm.Rank() {
		mine, theirs = theirs, mine
	}
	p, err := s.join([]int{peer}, true, mine, theirs)
	s.mu.Lock()
	defer s.mu.Unlock()
	result.serverGroup = p
	return err
}

func (s *Session) sharesServer(o *peerInfo) bool {
	return o.Identity.Worker == s.Device.Server.Worker() && s.Device.Driver.Reach(o.Identity.Ordinal) == nil
}

func (s *Session) serverGroupWith(peer int) *serverGroup {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.pairings[peer]; p != nil {
		return p.serverGroup
	}
	return nil
}

func rangeOf(r mem.Region) driver.Range { return driver.Range{Addr: r.Addr, Bytes: r.Bytes} }

// longestCopy returns the most of a source that one part on a server may take a copy of. Each part costs a launch, and the
// matching of all members.
func (t *team) longestCopy() int { return 4 * t.session.Device.StagingBytes }

// meet is run for a team with a server group. No rank knows whether another's source is multiplied, and so copied. All
// therefore take a long one of a sum in stretches.
func (t *team) meet(st state, sig coll.Signature, p *coll.Pass, dst, src mem.Region) {
	most := t.longestCopy()
	if p.Op != elem.Sum || p.Outward() || src.Bytes <= most {
		t.meetOn(st, sig, p, dst, src, 0)
		return
	}
	_, blocked := p.Blocked()
	t.Runs(p, coll.Everything, p.Window, blocked, p.Spec.In.Size(), func(at, _ driver.Ptr, bytes int) {
		for done := 0; done < bytes && !st.Failed(); done += most {
			t.meetOn(st, sig, p, dst, src.Slice(int(at)+done, min(most, bytes-done)), int(at)+done)
		}
	})
}

// meetOn queues the part of a pass that reads one stretch of the sources, which begins at an offset.
func (t *team) meetOn(st state, sig coll.Signature, p *coll.Pass, dst, stretch mem.Region, offset int) {
	defer st.Rewind(st.Used())
	if overwritten := p.Operation == plan.AllToAll && dst.Addr == stretch.Addr; overwritten || st.Scales(stretch) {
		stretch = st.Clone(stretch)
	}
	t.passes++
	part := driver.Part{
		Group: t.serverGroup.ID(), Number: t.passes, Member: t.Me, Members: len(t.LocalRanks),
		Signature: buffer.Raw([]coll.Signature{sig}), Dst: rangeOf(dst), Src: rangeOf(stretch),
	}
	if t.Me == 0 {
		for i := range t.LocalRanks {
			t.Dst[i] = coll.Operand{Addr: driver.Ptr(i+1) << localRankShift, Holds: coll.Everything}
			t.Src[i] = t.Dst[i]
		}
		part.In, part.Out, part.Op, part.Divide = p.Spec.In, p.Spec.Out, p.Spec.Op, p.Spec.Divide
		t.AddMoves((*moves)(&part.Moves), p, p.Window, 1)
		if p.Op == elem.Sum && !p.Outward() {
			part.Moves = moves(part.Moves).reading(p, offset, stretch.Bytes)
		}
	}
	st.meet([]driver.Part{part})
}

func (st state) meet(parts []driver.Part) {
	if len(parts) > 0 && st.Flush() {
		st.Check(st.session.Device.Server.Meet(st.Stream.Handle, parts))
	}
}

// moves takes the moves of a pass whose addresses only name a local rank, from the bit localRankShift up, and an offset.
type moves []driver.Move

const localRankShift = 56

func (m *moves) Add(dsts, srcs []driver.Ptr, count int) {
	split := func(addrs []driver.Ptr) (localRanks uint32, offset int) {
		for _, p := range addrs {
			localRanks, offset = localRanks|1<<(p>>localRankShift-1), int(p&(1<<localRankShift-1))
		}
		return localRanks, offset
	}
	move := driver.Move{Count: count}
	move.Dsts, move.DstAt = split(dsts)
	move.Srcs, move.SrcAt = split(srcs)
	if count > 0 {
		*m = append(*m, move)
	}
}

// reading returns what the moves do with a stretch of their sources, as moves of that alone.
func (m moves) reading(p *coll.Pass, offset, bytes int) (within moves) {
	in, out := p.Spec.In.Size(), p.Spec.Out.Size()
	for _, move := range m {
		if from, to := max(move.SrcAt, offset), min(move.SrcAt+move.Count*in, offset+bytes); from < to {
			move.DstAt += (from - move.SrcAt) / in * out
			move.SrcAt, move.Count = from-offset, (to-from)/in
			within = append(within, move)
		}
	}
	return within
}

// A messageSignature is the signature of a message. Its sender is member 0, and its receiver member 1.
type messageSignature struct{ count, typ, tag, from int }

// part returns this rank's part of a message within a pair.
func (s *Session) part(p *serverGroup, t coll.Transfer) driver.Part {
	s.mu.Lock()
	p.numbers[t.Route]++
	part := driver.Part{Group: p.ID(), Channel: uint64(t.Tag) << 1, Number: p.numbers[t.Route], Members: 2}
	s.mu.Unlock()
	from, to := s.Comm.Rank(), t.Peer
	if t.Send {
		part.Src, part.In, part.Out = rangeOf(t.Region), elem.Uint8, elem.Uint8
		part.Moves = []driver.Move{{Dsts: 1 << 1, Srcs: 1 << 0, Count: t.Bytes}}
	} else {
		part.Dst, part.Member, from, to = rangeOf(t.Region), 1, to, from
	}
	if from > to {
		part.Channel |= 1
	}
	signed := messageSignature{t.Count, int(t.Type), t.Tag, from}
	if t.Count == 0 {
		signed.typ = int(elem.Uint8)
	}
	part.Signature = buffer.Raw([]messageSignature{signed})
	return part
}

// cancelled hears from the server that a server group's passes no longer run. It must not wait.
func (s *Session) cancelled(p *serverGroup, why *driver.Cancellation) {
	p.failed.Store(true)
	a, b := why.Members[0], why.Members[1]
	if x, y, ok := decodeBoth[coll.Signature](why); ok && !p.pair && max(a, b) < len(p.ranks) {
		if a > b {
			a, b, x, y = b, a, y, x
		}
		s.Comm.Mismatch(p.ranks[a], x.String(), p.ranks[b], y.String())
	} else if x, y, ok := decodeBoth[messageSignature](why); ok && p.pair {
		if a != 0 {
			x, y = y, x
		}
		sent, received := coll.End{Payload: coll.Payload{Count: x.count, Type: elem.Type(x.typ)}, Tag: x.tag, Send: true}, coll.End{Payload: coll.Payload{Count: y.count, Type: elem.Type(y.typ)}, Tag: y.tag, Send: false}
		s.Comm.Mismatch(x.from, sent.String(), s.Comm.Rank()+p.ranks[0]-x.from, received.String())
	} else { // the cause is usually on its way
		time.AfterFunc(stream.Grace, func() { s.Comm.Fail(stream.ErrGivenUp) })
	}
}

func decodeBoth[T any](why *driver.Cancellation) (x, y T, ok bool) {
	both := make([]T, 2)
	ok = len(why.Signatures[0]) == mem.SizeOf[T]() && len(why.Signatures[1]) == mem.SizeOf[T]()
	copy(buffer.Raw(both), slices.Concat(why.Signatures[:]...))
	return both[0], both[1], ok
}

// late appends the ranks for which this one's streams wait, unless they are there.
func (p *serverGroup) late(ranks []int) []int {
	for members := p.Late(); members != 0; members &= members - 1 {
		if rank := p.ranks[min(bits.TrailingZeros32(members), len(p.ranks)-1)]; !slices.Contains(ranks, rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}
