package server

import (
	"errors"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

func (c *client) checkPart(p *protocol.Part) error {
	if p.Member >= p.Members {
		return protocol.Errorf(protocol.InvalidValue, "there is no member %d among %d", p.Member, p.Members)
	}
	for _, r := range []protocol.Range{p.Dst, p.Src} {
		if r.Bytes > 0 {
			if err := c.memory.Check(driver.Line(r.Addr, r.Bytes)); err != nil {
				return err
			}
		}
	}
	if len(p.Moves) == 0 {
		return nil
	}
	valid := p.In.Valid() && p.Out.Valid()
	if p.Op == 0 {
		valid = valid && p.In == p.Out
	} else {
		valid = valid && p.Op.Takes(p.In) && p.Op.Takes(p.Out) && (p.In == p.Out || p.In == p.Out.Partial(p.Op) || p.Out == p.In.Partial(p.Op))
	}
	if !valid {
		return protocol.Errorf(protocol.InvalidValue, "no pass makes %v of %v by %v", p.Out, p.In, p.Op)
	}
	return nil
}

// pass queues a meeting's kernels on s, and orders the other streams around them.
func (s *stream) pass(participants []participant) error {
	plan := participants[0].Part
	for _, move := range plan.Moves {
		if !fits(participants, move.Dsts, move.DstAt, move.Count, plan.Out.Size(), dstOf) || !fits(participants, move.Srcs, move.SrcAt, move.Count, plan.In.Size(), srcOf) {
			return protocol.Errorf(protocol.InvalidValue, "a pass reaches past the buffers of its members")
		}
	}
	for i, other := range participants {
		if i == 0 || other.ready != participants[i-1].ready {
			if err := s.follow(other.ready); err != nil {
				return err
			}
		}
	}
	var err error
	if len(plan.Moves) > 0 {
		var dsts, srcs [protocol.MaxMembers]driver.Ptr
		s.batch.Begin(s.device.kernels, s.handle, kernels.Spec{In: plan.In, Out: plan.Out, Op: plan.Op, Divide: plan.Divide}, s.device.abortFlag)
		for _, move := range plan.Moves {
			if from := addresses(srcs[:0], participants, move.Srcs, move.SrcAt, srcOf); len(from) > 0 {
				s.batch.Add(addresses(dsts[:0], participants, move.Dsts, move.DstAt, dstOf), from, move.Count)
			}
		}
		err = s.batch.End()
	}
	s.client.worker.passes.Add(1)
	done, fault := s.newPoint(false) // even after an error, some kernels may be queued
	if fault != nil {
		return fault
	}
	defer done.drop()
	for _, other := range participants {
		if other.only {
			other.stream.last.drop()
			other.stream.last = done.use()
		} else {
			err = errors.Join(err, other.stream.follow(done))
		}
	}
	return err
}

func dstOf(s participant) protocol.Range { return s.Dst }
func srcOf(s participant) protocol.Range { return s.Src }

// fits reports whether all members are there, and each one's buffer is empty or holds count elements at an offset.
func fits(participants []participant, members uint32, at, count, size int, buffer func(participant) protocol.Range) bool {
	for i, s := range participants {
		if bytes := buffer(s).Bytes; members>>i&1 != 0 && bytes > 0 && (at > bytes || count > (bytes-at)/size) {
			return false
		}
	}
	return members>>len(participants) == 0
}

// addresses appends the place at an offset in each member's buffer, unless that is empty.
func addresses(to []driver.Ptr, participants []participant, members uint32, at int, buffer func(participant) protocol.Range) []driver.Ptr {
	for i, s := range participants {
		if r := buffer(s); members>>i&1 != 0 && r.Bytes > 0 {
			to = append(to, r.Addr+driver.Ptr(at))
		}
	}
	return to
}
