package faulttest

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/tutti/tutti"
)

// seedVariable makes the test binary a rank.
const seedVariable = "FAULT_RANK_SEED"

func TestMain(m *testing.M) {
	if seed, err := strconv.ParseUint(os.Getenv(seedVariable), 10, 64); err == nil {
		run := func(ctx context.Context) error { return runRank(ctx, seed) }
		if os.Getenv(memberVariable) != "" {
			run = train
		}
		if err := withoutLeaks(run); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	os.Exit(m.Run())
}

// A report is a line that a rank prints: when it has begun, when a call has failed, and after Shrink.
type report struct {
	At      time.Time
	Error   string
	Blamed  int   // the rank in a *PeerError, or -1
	Members []int // of the shrunk communicator
}

func say(r report, err error) {
	r.At, r.Blamed = time.Now(), -1
	if peer, ok := errors.AsType[*tutti.PeerError](err); ok {
		r.Blamed = peer.Rank
	}
	if err != nil {
		r.Error = err.Error()
	}
	line, _ := json.Marshal(r)
	fmt.Printf("%s\n", line)
}

const (
	maxBlock = 1 << 17
	canary   = -7
)

var errWrong = errors.New("a call returned a wrong result")

// A rank makes the same random calls as all others, and checks them.
type rank struct {
	comm     *tutti.Comm
	dst, src []int32
}

// withoutLeaks fails if run leaves a descriptor, a mapping or a goroutine.
func withoutLeaks(run func(context.Context) error) error {
	time.Sleep(time.Microsecond) // a timer starts Go's poller, which keeps its descriptors
	descriptors, _ := holdings()
	if err := run(context.Background()); err != nil {
		return err
	}
	if d, m := holdings(); len(d) > len(descriptors) || m > 0 {
		return fmt.Errorf("%d mappings are left, and the descriptors %v, where Join found %v", m, d, descriptors)
	}
	return goleak.Find()
}

func runRank(ctx context.Context, seed uint64) error {
	c, err := tutti.Join(ctx)
	if err != nil {
		return err
	}
	r, room := rank{comm: c}, maxBlock*c.Size()
	all, mapped := make([]int32, 2*room), seed%3 == 0 || seed%3 == 1 && c.Rank()%2 == 0
	if mapped {
		if all, err = tutti.Alloc[int32](c, 2*room); err != nil {
			return err
		}
	}
	r.dst, r.src = all[:room], all[room:]
	if err := r.live(ctx, seed); err != nil {
		return err
	}
	_ = r.comm.Close() // the others may have been quicker to leave
	if mapped {
		err = c.Free(tutti.Of(all))
	}
	return err
}

func holdings() (descriptors []string, mappings int) {
	fds, _ := os.ReadDir("/proc/self/fd")
	for _, fd := range fds {
		target, _ := os.Readlink("/proc/self/fd/" + fd.Name())
		descriptors = append(descriptors, fd.Name()+"="+target)
	}
	maps, _ := os.ReadFile("/proc/self/maps")
	return descriptors, bytes.Count(maps, []byte("memfd:tutti"))
}

func (r *rank) live(ctx context.Context, seed uint64) error {
	if os.Getenv(enduringVariable) != "" {
		return r.endure(ctx, seed)
	}
	first := r.comm.Rank()
	err := r.comm.Barrier(ctx)
	say(report{}, err)
	for random := rand.New(rand.NewPCG(seed, 0)); err == nil; {
		err = r.call(ctx, random)
	}
	if errors.Is(err, errWrong) {
		return err
	}
	say(report{}, err)

	members, err := r.shrink(ctx, first)
	for i := range r.dst {
		r.dst[i] = canary
	}
	if say(report{Members: members}, err); err != nil {
		return nil
	}

	// By the next line, a frozen rank has woken up, and done what it had left to do.
	if _, err := bufio.NewReader(os.Stdin).ReadString('\n'); err != nil {
		return err
	}
	if i := slices.IndexFunc(r.dst, func(v int32) bool { return v != canary }); i >= 0 {
		return fmt.Errorf("element %d was written after Shrink", i)
	}
	for i, random := 0, rand.New(rand.NewPCG(seed, 1)); i < 10 && err == nil; i++ {
		err = r.call(ctx, random)
	}
	return err
}

// shrink returns the ranks that are left, by their first numbers.
func (r *rank) shrink(ctx context.Context, first int) ([]int, error) {
	for {
		next, err := r.comm.Shrink(ctx)
		if err != nil {
			return nil, err
		}
		r.comm = next
		members := make([]int, next.Size())
		if next.AllGather(ctx, tutti.Of(members), tutti.Of([]int{first})) == nil {
			return members, nil
		}
	}
}

func (r *rank) call(ctx context.Context, random *rand.Rand) error {
	c := r.comm
	me, size := c.Rank(), c.Size()
	n, root, salt := 1+random.IntN(maxBlock>>random.IntN(14)), random.IntN(size), random.IntN(1000)
	value := func(rank, i int) int32 { return int32(salt + rank<<20 + i) }
	sum := func(i int) int32 { return int32(size*(salt+i) + size*(size-1)/2<<20) }
	dst, src, of := r.dst[:n*size], r.src[:n*size], tutti.Of[int32]
	for i := range src {
		src[i] = value(me, i)
	}

	var err error
	want := sum
	switch random.IntN(9) {
	case 0:
		dst, err = nil, c.Barrier(ctx)
	case 1:
		dst, want, err = src, func(i int) int32 { return value(root, i) }, c.Broadcast(ctx, of(src), root)
	case 2:
		dst, want, err = dst[:n], func(i int) int32 { return sum(me*n + i) }, c.ReduceScatter(ctx, of(dst[:n]), of(src), tutti.Sum)
	case 3:
		want, err = func(i int) int32 { return value(i/n, i%n) }, c.AllGather(ctx, of(dst), of(src[:n]))
	case 4:
		want, err = func(i int) int32 { return value(i/n, me*n+i%n) }, c.AllToAll(ctx, of(dst), of(src))
	case 5:
		from, to := (me+size-root)%size, (me+root)%size
		want = func(i int) int32 { return value(from, i) }
		err = c.Exchange(ctx, []tutti.Message{{Buf: of(dst), Peer: from}}, []tutti.Message{{Buf: of(src), Peer: to}})
	default:
		err = c.AllReduce(ctx, of(dst), of(src), tutti.Sum)
	}
	for i := 0; i < len(dst) && err == nil; i++ {
		if dst[i] != want(i) {
			err = fmt.Errorf("%w: element %d of %d is %d, want %d", errWrong, i, len(dst), dst[i], want(i))
		}
	}
	return err
}
