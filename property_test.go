package tutti_test

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strconv"
	"testing"

	"pgregory.net/rapid"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/elem"
	"github.com/tutti/tutti/internal/plan"
)

// modelCalls draws calls whose buffers have up to about so many bytes.
func modelCalls(most int) *rapid.Generator[modelCall] {
	uneven := []string{"ReduceScatter", "AllGather", "AllToAll", "Gather", "Scatter"}
	names := append([]string{"AllReduce", "Reduce", "Broadcast", "Barrier", "AllReduceMany", "Send", "Exchange", "Split"}, uneven...)
	return rapid.Custom(func(t *rapid.T) modelCall {
		// Rapid favours the first of any choice, so all but the size come from a hash.
		seed := rapid.IntRange(0, 1<<30).Draw(t, "seed")
		scale := rapid.IntRange(0, 3).Draw(t, "scale")
		seed += scale << 30
		pick := func(what, n int) int { return int(scramble(seed, what, -3) % uint64(n)) }
		c := modelCall{Name: names[pick(0, len(names))], Type: modelTypes[pick(1, len(modelTypes))], Seed: seed}
		c.Op = []tutti.Op{tutti.Sum, tutti.Sum, tutti.Avg, tutti.Prod, tutti.Min, tutti.Max}[pick(2, 6)]
		c.Uneven = slices.Contains(uneven, c.Name) && pick(3, 2) == 0
		c.Count = pick(4, []int{32, 2 << 10, 64 << 10, most}[scale]) / max(c.Type.Size(), scale)
		return c
	})
}

// seedRapid makes rapid try the same few cases on each run, unless its own flags ask for others.
func seedRapid(t *testing.T, checks int) {
	given := map[string]bool{}
	flag.Visit(func(f *flag.Flag) { given[f.Name] = true })
	for name, value := range map[string]uint64{"rapid.checks": uint64(checks), "rapid.seed": scramble(nameAsInts(t)...) >> 1} {
		if f := flag.Lookup(name); !given[name] {
			old := f.Value.String()
			t.Cleanup(func() { f.Value.Set(old) })
			f.Value.Set(strconv.FormatUint(value, 10))
		}
	}
}

func nameAsInts(t *testing.T) (ints []int) {
	for _, r := range t.Name() {
		ints = append(ints, int(r))
	}
	return ints
}

// flatAlgorithms are those that apply where all ranks share a host, or none do.
func flatAlgorithms() []plan.Algorithm {
	all := plan.Algorithms()
	return slices.DeleteFunc(slices.Clone(all), func(a plan.Algorithm) bool {
		return slices.ContainsFunc(all, func(flat plan.Algorithm) bool { return flat.TwoLevel() == a })
	})
}

// For a longer search: go test -run RandomCalls -rapid.checks 100 -rapid.seed 7
func TestRandomCallsMatchTheModel(t *testing.T) {
	checks, most := 2, 1<<20
	if testing.Short() {
		checks, most = 1, 128<<10
	}
	for _, algorithm := range append(flatAlgorithms(), "") {
		for _, transport := range []string{"shm", "tcp"} {
			t.Run(fmt.Sprint(cmp.Or(algorithm, "chosen"), "/", transport), func(t *testing.T) {
				t.Setenv("TUTTI_ALGORITHM", string(algorithm))
				seedRapid(t, checks)
				rapid.Check(t, func(r *rapid.T) {
					n := rapid.SampledFrom([]int{3, 5, 2, 4, 7, 6, 1, 8, 11}).Draw(r, "ranks")
					reproducible := rapid.IntRange(0, 3).Draw(r, "reproducible") == 3
					calls := rapid.SliceOfN(modelCalls(most), 12, 24).Draw(r, "calls")
					t.Setenv("TUTTI_REPRODUCIBLE", map[bool]string{false: "0", true: "1"}[reproducible])
					ctx, cancel := context.WithTimeout(t.Context(), patience)
					defer cancel()
					if err := tutti.Local(ctx, n, func(ctx context.Context, c *tutti.Comm) error {
						return runScript(ctx, c, calls, reproducible)
					}, tutti.WithTransport(transport)); err != nil {
						r.Fatal(err)
					}
				})
			})
		}
	}
}

// runScript makes the calls, and checks each. After a Split they go to the two communicators in turn.
func runScript(ctx context.Context, c *tutti.Comm, calls []modelCall, rough bool) (err error) {
	var part *tutti.Comm // nil also for a rank that the last Split left out
	defer func() { err = cmp.Or(err, part.Close()) }()
	comms := [2]*tutti.Comm{c, c}
	for i, call := range calls {
		switch on := comms[i%2]; {
		case call.Name == "Split":
			if err = part.Close(); err == nil {
				part, err = splitAtRandom(ctx, c, call.Seed)
				comms[0] = part
			}
		case on != nil:
			err = modelView{call, on.Rank(), on.Size(), rough}.check(ctx, on)
		}
		if err != nil {
			c.Abort(err)
			return fmt.Errorf("call %d, %+v: %w", i, call, err)
		}
	}
	return nil
}

func splitAtRandom(ctx context.Context, c *tutti.Comm, seed int) (*tutti.Comm, error) {
	color := func(rank int) int { return []int{0, 0, 0, 5, 5, -1}[scramble(seed, rank)%6] }
	key := func(rank int) int { return int(scramble(rank, seed) % 3) }
	var members []int
	for rank := range c.Size() {
		if color(rank) == color(c.Rank()) && color(rank) >= 0 {
			members = append(members, rank)
		}
	}
	slices.SortStableFunc(members, func(a, b int) int { return key(a) - key(b) })
	part, err := c.Split(ctx, color(c.Rank()), key(c.Rank()))
	if err == nil && (part == nil != (members == nil) || part != nil && (part.Size() != len(members) || members[part.Rank()] != c.Rank())) {
		err = fmt.Errorf("rank %d is not at its place among %v", c.Rank(), members)
	}
	return part, err
}

// An arena is a rank's memory for one call: the source, the destination, and margins around them.
type arena struct {
	bytes []byte
	t     elem.Type
}

func (a arena) put(at int, elements []uint64) {
	size := a.t.Size()
	packed := make([]byte, len(elements)*size+8)
	for i, bits := range elements {
		binary.LittleEndian.PutUint64(packed[i*size:], bits)
	}
	copy(a.bytes[at:], packed[:len(elements)*size])
}

func (a arena) buffer(at, count int) tutti.Buffer {
	return tutti.OfBytes(a.bytes[at:][:count*a.t.Size()], tutti.Type(a.t))
}

// check makes the call, in place or not and on either kind of memory, as the seed says for this rank.
// All memory but the result must stay as it was.
func (v modelView) check(ctx context.Context, c *tutti.Comm) error {
	const margin = 64
	src, want, at := v.buffers()
	size, h := v.Type.Size(), scramble(v.Seed, v.rank, -4)
	if v.Seed%3 == 0 { // all ranks alike, as a fused call needs them
		h = scramble(v.Seed, -4)
	}
	mapped, inPlace := h&1 == 0, (h&2 == 0 || v.Name == "Broadcast") && at >= 0
	srcAt := margin + []int{0, 0, size, 1}[h>>2%4]
	dstAt := srcAt + len(src)*size + margin
	if inPlace {
		if dstAt = srcAt; len(src) < len(want) {
			srcAt += at * size
		} else if len(src) > len(want) {
			dstAt += at * size
		}
	}
	a := arena{make([]byte, 4*margin+(len(src)+len(want))*size), v.Type}
	if mapped {
		var err error
		if a.bytes, err = tutti.Alloc[uint8](c, len(a.bytes)); err != nil {
			return err
		}
		defer c.Free(tutti.Of(a.bytes))
	}
	copy(a.bytes, bytes.Repeat([]byte{0xA5}, len(a.bytes)))
	a.put(srcAt, src)
	after := arena{bytes.Clone(a.bytes), v.Type}
	after.put(dstAt, want)

	if err := v.call(ctx, c, a.buffer(dstAt, len(want)), a.buffer(srcAt, len(src))); err != nil {
		return err
	}
	if bytes.Equal(a.bytes, after.bytes) {
		return nil
	}
	i := 0
	for a.bytes[i] == after.bytes[i] {
		i++
	}
	return fmt.Errorf("rank %d of %d (mapped: %t, in place: %t) has %#x, not %#x, in byte %d of its %d-byte result",
		v.rank, v.size, mapped, inPlace, a.bytes[i], after.bytes[i], i-dstAt, len(want)*size)
}

func (v modelView) call(ctx context.Context, c *tutti.Comm, dst, src tutti.Buffer) error {
	name, root, counts := v.Name, v.root(), v.blocksFrom(0)
	if v.Uneven {
		name += "V"
	}
	to, from, tag := (v.rank+root)%v.size, (v.rank-root+v.size)%v.size, v.Seed%3
	switch name {
	case "Barrier":
		return c.Barrier(ctx)
	case "Broadcast":
		return c.Broadcast(ctx, dst, root)
	case "AllReduce":
		return c.AllReduce(ctx, dst, src, v.Op)
	case "AllReduceMany":
		cut := func(b tutti.Buffer) []tutti.Buffer {
			n := b.Len()
			return []tutti.Buffer{b.Slice(0, n/100), b.Slice(n/100, n/7), b.Slice(n/7, n)}
		}
		return c.AllReduceMany(ctx, cut(dst), cut(src), v.Op)
	case "Reduce":
		return c.Reduce(ctx, dst, src, v.Op, root)
	case "ReduceScatter":
		return c.ReduceScatter(ctx, dst, src, v.Op)
	case "ReduceScatterV":
		return c.ReduceScatterV(ctx, dst, src, v.Op, counts)
	case "AllGather":
		return c.AllGather(ctx, dst, src)
	case "AllGatherV":
		return c.AllGatherV(ctx, dst, src, counts)
	case "AllToAll":
		return c.AllToAll(ctx, dst, src)
	case "AllToAllV":
		return c.AllToAllV(ctx, dst, src, v.blocksTo(v.rank), v.blocksFrom(v.rank))
	case "Gather":
		return c.Gather(ctx, dst, src, root)
	case "GatherV":
		return c.GatherV(ctx, dst, src, counts, root)
	case "Scatter":
		return c.Scatter(ctx, dst, src, root)
	case "ScatterV":
		return c.ScatterV(ctx, dst, src, counts, root)
	case "Exchange":
		return c.Exchange(ctx, []tutti.Message{{Buf: dst, Peer: from, Tag: tag}}, []tutti.Message{{Buf: src, Peer: to, Tag: tag}})
	case "Send":
		sent := make(chan error)
		go func() { sent <- c.Send(ctx, src, to, tag) }()
		return errors.Join(c.Recv(ctx, dst, from, tag), <-sent)
	}
	return fmt.Errorf("the model has no %s", name)
}
