package verify

import (
	"errors"
	"fmt"
	"math/big"

	"github.com/tutti/tutti/internal/plan"
)

// state is what the verifier knows of a step.
type state struct {
	after    int // steps that are complete when it starts
	done     bool
	messages []*message // that it sends or receives

	// heard is the ranks that have entered the call for sure when this step is complete. Once the
	// earlier steps are complete too, it includes what they heard. Only a barrier needs it.
	heard *big.Int
}

// A message is a Send, and the step that receives it.
type message struct {
	sender, receiver *rank
	send             int
	previous         *message // between the same ranks
}

func (m *message) done() bool { return m == nil || m.sender.states[m.send].done }

// match pairs the steps that send with those that receive.
func (j *job) match() error {
	queues := map[[2]int][]*message{}
	for _, r := range j.ranks {
		for i, step := range r.Steps {
			if step.Kind != plan.Send {
				continue
			}
			m, pair := &message{sender: r, send: i}, [2]int{r.id, step.Peer}
			if queue := queues[pair]; len(queue) > 0 {
				m.previous = queue[len(queue)-1]
			}
			queues[pair] = append(queues[pair], m)
			r.states[i].messages = []*message{m}
		}
	}
	for _, r := range j.ranks {
		for i, step := range r.Steps {
			for _, from := range senders(step) {
				pair := [2]int{from.Peer, r.id}
				if len(queues[pair]) == 0 {
					return r.faultf(i, "rank %d never sends it this message", from.Peer)
				}
				m := queues[pair][0]
				queues[pair], m.receiver = queues[pair][1:], r
				if sent := m.sender.Steps[m.send]; sent.Count != step.Count || sent.Src.Wide != from.Wide {
					return r.faultf(i, "expects %d elements (wide: %t), and rank %d sends %d (wide: %t)",
						step.Count, from.Wide, from.Peer, sent.Count, sent.Src.Wide)
				}
				r.states[i].messages = append(r.states[i].messages, m)
			}
		}
	}
	return j.checkConnected()
}

// checkConnected checks that all messages are received, and that they link all ranks, since only a
// message can show that two ranks made different calls.
func (j *job) checkConnected() error {
	reached := map[*rank]bool{j.ranks[0]: true}
	for queue := []*rank{j.ranks[0]}; len(queue) > 0; queue = queue[1:] {
		for i, s := range queue[0].states {
			for _, m := range s.messages {
				if m.receiver == nil {
					return m.sender.faultf(i, "rank %d never receives this message", m.sender.Steps[i].Peer)
				}
				for _, r := range [...]*rank{m.sender, m.receiver} {
					if !reached[r] {
						reached[r], queue = true, append(queue, r)
					}
				}
			}
		}
	}
	for _, r := range j.ranks {
		if !reached[r] {
			return fmt.Errorf("no messages link rank %d with rank 0", r.id)
		}
	}
	return nil
}

// run takes the most grudging schedule: a message moves only once its receiving step has all its
// senders, and those have nothing older under way to it. No step that can go on ever stops being able
// to, so if this schedule ends, all do.
func (j *job) run() error {
	waiting := append([]*rank(nil), j.ranks...)
	listed := make([]bool, len(j.ranks))
	wake := func(r *rank) {
		if !listed[r.id] {
			listed[r.id], waiting = true, append(waiting, r)
		}
	}
	for ; len(waiting) > 0; waiting = waiting[1:] {
		listed[waiting[0].id] = false
		if err := j.advance(waiting[0], wake); err != nil {
			return err
		}
	}
	for _, r := range j.ranks {
		if r.complete < len(r.Steps) {
			return r.faultf(r.complete, "deadlock: it never completes")
		}
	}
	return nil
}

// advance starts and completes what it can of r's steps, and wakes the ranks that this may help.
func (j *job) advance(r *rank, wake func(*rank)) error {
	for ; r.complete < len(r.Steps) && r.states[r.complete].done; r.complete++ {
		if s := &r.states[r.complete]; r.Operation == plan.Barrier {
			s.heard = union(s.heard, r.heardAfter(r.complete))
		}
	}
	for ; r.started < len(r.Steps) && r.states[r.started].after <= r.complete; r.started++ {
		if step := r.Steps[r.started]; step.Kind == plan.Send {
			wake(j.ranks[step.Peer])
		}
	}
	for i := r.complete; i < r.started; i++ {
		if r.Steps[i].Kind == plan.Send || !r.states[i].ready() {
			continue
		}
		if err := j.perform(r, i); err != nil {
			return r.faultf(i, "%w", err)
		}
		s := &r.states[i]
		s.done = true
		wake(r)
		for _, m := range s.messages {
			sent := &m.sender.states[m.send]
			sent.done = true
			wake(m.sender)
			if r.Operation == plan.Barrier {
				s.heard = union(s.heard, m.sender.heardAfter(sent.after))
			}
		}
	}
	return nil
}

func (s *state) ready() bool {
	for _, m := range s.messages {
		if m.send >= m.sender.started || !m.previous.done() {
			return false
		}
	}
	return !s.done
}

// heardAfter returns the ranks that have entered the call for sure once so many steps are complete.
func (r *rank) heardAfter(steps int) *big.Int {
	if steps == 0 {
		return only(r.id)
	}
	return r.states[steps-1].heard
}

func union(a, b *big.Int) *big.Int {
	if a == nil {
		return b
	}
	return new(big.Int).Or(a, b)
}

func (r *rank) read(p plan.Place, count int) ([]run, error) {
	return r.memory.read(r.extent(p, count).from, r.width(p.Wide), count)
}

// perform does a step that writes.
func (j *job) perform(r *rank, i int) error {
	step, messages := r.Steps[i], r.states[i].messages
	operands := step.Operands
	switch step.Kind {
	case plan.Recv:
		operands = senders(step)
	case plan.Copy:
		operands = []plan.Operand{{Peer: plan.Local, Place: step.Src}}
		if step.Src.Wide != step.Dst.Wide {
			return errors.New("copies between two widths")
		}
	}
	inputs := make([][]run, len(operands))
	var err error
	for k, operand := range operands {
		holder, place := r, operand.Place
		if operand.Peer != plan.Local {
			holder, place = messages[0].sender, messages[0].sender.Steps[messages[0].send].Src
			messages = messages[1:]
		}
		if inputs[k], err = holder.read(place, step.Count); err != nil {
			return fmt.Errorf("rank %d %w", holder.id, err)
		}
	}
	result := inputs[0]
	if step.Kind == plan.Fold {
		if !step.Final && r.width(step.Dst.Wide) < r.width(true) {
			return errors.New("rounds a partial result")
		}
		if result, err = j.terms.fold(inputs, step.Final); err != nil {
			return err
		}
	}
	r.memory.write(r.extent(step.Dst, step.Count).from, r.width(step.Dst.Wide), result)
	return nil
}
