//go:build linux && !tutti_static

package cuda_test

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
)

func TestMessages(t *testing.T) {
	run(t, layouts, oneQueue(true), func(r *rank) {
		checkExchange(r)
		checkManyMessages(r)
	})
}

func checkExchange(r *rank) {
	n, me := r.Size(), r.Rank()
	data := func(from, to, i, count int) []int32 {
		return filled(count, func(k int) int32 { return int32(from<<28 | to<<24 | i<<21 | k) })
	}
	counts, tags := []int{5, 0, 70001, 3}, []int{7, 7, 7, 2}
	var recvs, sends []tutti.Message
	for peer := range n {
		for i, count := range counts {
			sends = append(sends, tutti.Message{Buf: upload(r, data(me, peer, i, count)...), Peer: peer, Tag: tags[i]})
		}
		for _, i := range []int{3, 0, 1, 2} { // tags are matched in any order
			recvs = append(recvs, tutti.Message{Buf: upload(r, make([]int32, counts[i])...), Peer: peer, Tag: tags[i]})
		}
	}
	r.must(r.Exchange(r.ctx, recvs, sends))
	for k, m := range recvs {
		expect(r, fmt.Sprint("message ", k), m.Buf, data(m.Peer, me, (k+3)%4, m.Buf.Len())...)
	}
}

func checkManyMessages(r *rank) {
	n, me := r.Size(), r.Rank()
	if b := upload(r, int32(me)); n > 1 { // more messages than a pair has entries
		for range 520 {
			if me == 0 {
				r.must(r.Send(r.ctx, b, n-1, 0))
			} else if me == n-1 {
				r.must(r.Recv(r.ctx, b, 0, 0))
			}
		}
		expect(r, "the last message", b, int32(me%(n-1)))
	}
}

// Both ranks receive first, which works only if neither stream holds up the other.
func TestMessagesOnTwoStreams(t *testing.T) {
	run(t, []layout{twoProcesses, hosts}, oneQueue(false), func(r *rank) {
		in, out := upload[int32](r, -1), upload(r, int32(r.Rank()))
		other := r.newStream()
		out, err := other.Wrap(cuda.Addr(out), 1, out.Type())
		r.must(err)
		r.must(r.Recv(r.ctx, in, 1-r.Rank(), 0))
		r.must(r.Send(r.ctx, out, 1-r.Rank(), 0))
		expect(r, "the message", in, int32(1-r.Rank()))
		r.must(other.Close())
	})
}

// Each rank's first call is with a neighbour whose own first call is with a third rank, or is a collective.
func TestFirstMessagesOnTwoStreams(t *testing.T) {
	run(t, []layout{{name: "3processes", processes: []int{0, 1, 2}}}, oneQueue(false), func(host *rank) {
		for _, collective := range []bool{false, true} {
			host.apart(func(r *rank) {
				me, other := r.Rank(), r.newStream()
				in, sum := upload[int32](r, -1), upload[int32](r, 1)
				out, err := other.Wrap(cuda.Addr(upload(r, int32(me))), 1, in.Type())
				if r.must(err); !collective {
					r.must(r.Recv(r.ctx, in, (me+2)%3, 0))
					r.must(r.Send(r.ctx, out, (me+1)%3, 0))
					expect(r, "the message", in, int32(me+2)%3)
					r.must(other.Close())
					return
				}
				if me == 0 {
					r.must(r.Send(r.ctx, out, 1, 0))
				}
				if r.must(r.AllReduce(r.ctx, sum, sum, tutti.Sum)); me == 1 {
					r.must(r.Recv(r.ctx, in, 0, 0))
					expect[int32](r, "the message", in, 0)
				}
				expect[int32](r, "the sum", sum, 3)
				r.must(other.Close())
			})
		}
	})
}

// Messages of the host and of the GPU may share a tag, as long as both ends take them in one order.
func TestMessagesOfBothKinds(t *testing.T) {
	run(t, []layout{twoProcesses, hosts}, oneQueue(true), func(r *rank) {
		b, host := upload(r, int32(r.Rank())), []int32{int32(r.Rank())}
		move := map[int]func(context.Context, tutti.Buffer, int, int) error{0: r.Recv, 1: r.Send}[r.Rank()]
		for range 20 {
			r.must(cmp.Or(move(r.ctx, b, 1-r.Rank(), 3), move(r.ctx, tutti.Of(host), 1-r.Rank(), 3)))
		}
		if expect[int32](r, "the GPU's message", b, 1); host[0] != 1 {
			r.Errorf("the host's message is %v", host)
		}
	})
}

func TestMessageBetweenHostAndGPU(t *testing.T) {
	t.Parallel()
	run(t, []layout{goroutines, twoProcesses, hosts, served}, oneQueue(true), func(host *rank) {
		for form := range 4 {
			onHost, connected := form&1, form&2 != 0
			host.apart(func(r *rank) {
				b := upload(r, make([]int32, 3)...)
				if connected {
					r.must(r.outcome(r.AllReduce(r.ctx, b, b, tutti.Sum)))
				}
				if r.must(host.Barrier(r.ctx)); r.Rank() == onHost {
					b = tutti.Of(make([]int32, 3))
				}
				var err error
				if r.Rank() == 0 {
					err = r.Send(r.ctx, b, 1, 5)
				} else if r.Rank() == 1 {
					err = r.Recv(r.ctx, b, 0, 5)
				}
				if err = r.outcome(err); err == nil && r.Rank() != 1 { // it had no need to hear from anybody
					err = r.Barrier(r.ctx)
				}
				text := failsWith[*tutti.MismatchError](r, fmt.Sprint("form ", form), err).Error()
				if strings.Count(text, "int32 x 3") != 2 || strings.Count(text, "on a GPU") != 1 || !strings.Contains(text, "tag 5") {
					r.Errorf("the error is %q", text)
				}
			})
		}
	})
}
