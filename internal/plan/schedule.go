package plan

import (
	"cmp"
	"slices"
)

const (
	// window is the most steps that are under way at once, unless one moment has more.
	window = 64

	// rereadReach is how many writes later a read still finds the data in the cache.
	rereadReach = 32

	// scratchBudget is the scratch memory past which a step rather waits for a used temporary than
	// gets a new one.
	scratchBudget = 2 << 20
)

// A scheduler goes through the sorted steps once. It gives the temporaries their places, and makes
// each step wait for the last one that it conflicts with.
type scheduler struct {
	*builder
	plan *Plan

	index  int // of the current step
	opened int // the first step of its moment
	done   int // the steps that are complete when it starts

	lastUse []int // for each temporary, a step
	offsets []int // for each temporary, its place or -1
	slots   []slot
}

// An access is the addresses [from, to), touched by a step.
type access struct{ from, to, step int }

// A slot is a stretch of scratch memory, and the last step that uses its present temporary.
type slot struct{ offset, bytes, lastUse int }

// finish turns the collected steps into a plan.
func (b *builder) finish(algorithm Algorithm) *Plan {
	s := scheduler{builder: b, plan: &Plan{Algorithm: algorithm, Steps: b.sorted()}}
	s.findLastUses()
	blocking := 0 // the first step of the moment that may wait for a peer
	for i, batch := range b.batches {
		if i == 0 || batch.moment != b.batches[i-1].moment {
			s.opened, blocking = s.index, s.index
			if b.Operation == Barrier {
				s.done = s.index // it has no data to wait for, yet each stage passes on the news of the last
			}
		}
		for range batch.to - batch.from {
			step := &s.plan.Steps[s.index]
			s.done = max(s.done, min(s.index+1-window, blocking))
			for step.Kind == Copy && s.done < s.index && s.plan.Steps[s.done].Kind == Copy {
				s.done++ // one core does the copies in turn anyway
			}
			s.schedule(step)
			if step.Kind == Copy && blocking == s.index {
				blocking++
			}
			s.index++
		}
	}
	return s.plan
}

// sorted sorts the batches, and returns their steps in that order.
func (b *builder) sorted() []Step {
	if !slices.IsSortedFunc(b.batches, compareBatches) {
		b.batches = sortBatches(b.batches)
	} else if steps := b.steps; len(steps) > max(longList, cap(steps)/2) {
		b.steps = nil // the plan keeps them
		return steps
	}
	steps := make([]Step, 0, len(b.steps))
	for _, batch := range b.batches {
		steps = append(steps, b.steps[batch.from:batch.to]...)
	}
	return steps
}

func compareBatches(x, y batch) int {
	if x.tick != y.tick {
		return cmp.Compare(x.tick, y.tick)
	}
	return cmp.Compare(x.turn, y.turn)
}

// sortBatches is a stable counting sort by tick, since ticks are dense and each has few batches.
func sortBatches(batches []batch) []batch {
	last := 0
	for _, b := range batches {
		last = max(last, b.tick)
	}
	next := make([]int, last+2) // where each tick's next batch goes
	for _, b := range batches {
		next[b.tick+1]++
	}
	for tick := range last {
		next[tick+1] += next[tick]
	}
	sorted := make([]batch, len(batches))
	for _, b := range batches {
		sorted[next[b.tick]] = b
		next[b.tick]++
	}
	from := 0
	for _, to := range next[:last+1] {
		if to-from > 1 {
			slices.SortStableFunc(sorted[from:to], compareBatches)
		}
		from = to
	}
	return sorted
}

// eachPlace calls visit for the memory that the step reads, and then for what it writes.
func (step *Step) eachPlace(visit func(p *Place, written bool)) {
	if step.Kind == Send || step.Kind == Copy {
		visit(&step.Src, false)
	}
	for i := range step.Operands {
		if operand := &step.Operands[i]; operand.Peer == Local {
			visit(&operand.Place, false)
		}
	}
	if step.Kind != Send {
		visit(&step.Dst, true)
	}
}

func (s *scheduler) findLastUses() {
	if len(s.temps) == 0 {
		return
	}
	s.lastUse, s.offsets = make([]int, len(s.temps)), slices.Repeat([]int{-1}, len(s.temps))
	for i := range s.plan.Steps {
		s.plan.Steps[i].eachPlace(func(p *Place, _ bool) {
			if p.Space == Scratch {
				s.lastUse[p.Offset>>tempShift] = i
			}
		})
	}
}

func (s *scheduler) schedule(step *Step) {
	step.eachPlace(func(p *Place, written bool) {
		if step.Count == 0 {
			p.Offset = 0
			return
		}
		if p.Space == Scratch {
			p.Offset = s.place(p.Offset>>tempShift) + p.Offset&(1<<tempShift-1)
		}
		size := s.size
		if p.Wide {
			size = s.wideSize
		}
		from := s.address(*p)
		a := access{from, from + step.Count*size, s.index}
		switch {
		case written:
			s.waitFor(s.reads, a)
			s.waitFor(s.writes, a)
			s.writes = append(s.writes, a)
			step.Reread = p.Space == Scratch
		case p.Space == Scratch:
			s.waitFor(s.writes, a)
			s.reads = append(s.reads, a)
		case p.Space == Dst || s.InPlace:
			s.waitFor(s.writes, a)
			s.markReread(a)
			s.reads = append(s.reads, a)
		}
	})
	step.After = s.done
	s.reads, s.writes = s.recent(s.reads), s.recent(s.writes)
}

// recent drops the accesses that can no longer matter, once they are many.
func (s *scheduler) recent(list []access) []access {
	if old := len(list) - window; old >= window && list[old-1].step < s.done {
		return list[:copy(list, list[old:])]
	}
	return list
}

// waitFor makes the current step wait for the last of the earlier accesses that overlaps a.
func (s *scheduler) waitFor(earlier []access, a access) {
	for i := len(earlier) - 1; i >= 0 && earlier[i].step >= s.done; i-- {
		if e := &earlier[i]; e.from < a.to && a.from < e.to && e.step != a.step {
			s.done = e.step + 1
			return
		}
	}
}

func (s *scheduler) markReread(a access) {
	for _, w := range s.writes[max(len(s.writes)-rereadReach, 0):] {
		if w.from < a.to && a.from < w.to {
			s.plan.Steps[w.step].Reread = true
		}
	}
}

// place returns the offset of a temporary, which gets one at its first use.
func (s *scheduler) place(temp int) int {
	if s.offsets[temp] >= 0 {
		return s.offsets[temp]
	}
	bytes := ceilDiv(s.temps[temp], cacheLine) * cacheLine
	var oldest *slot
	for i := range s.slots {
		free := &s.slots[i]
		if free.bytes >= bytes && free.lastUse < s.opened && (oldest == nil || free.lastUse < oldest.lastUse) {
			oldest = free
		}
	}
	if oldest == nil || oldest.lastUse >= s.done && s.plan.Scratch+bytes <= scratchBudget {
		s.slots = append(s.slots, slot{offset: s.plan.Scratch, bytes: bytes})
		s.plan.Scratch += bytes
		oldest = &s.slots[len(s.slots)-1]
	}
	oldest.lastUse = s.lastUse[temp]
	s.offsets[temp] = oldest.offset
	return oldest.offset
}
