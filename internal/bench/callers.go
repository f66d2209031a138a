package bench

import (
	"context"

	"github.com/tutti/tutti"
)

// UseGo makes w queue each call with Comm.Go, and wait for it.
func (w *Workload) UseGo() {
	call := w.operation.call
	queued := func(ctx context.Context) error { return call(ctx, w) }
	w.replaceCall(func(ctx context.Context, w *Workload) error { return w.comm.Go(ctx, queued).Wait() })
}

// UseExchange makes a pingpong of two ranks pass each message in an Exchange of its own.
func (w *Workload) UseExchange() {
	recvs, sends := []tutti.Message{{Buf: w.dst, Peer: w.partner()}}, []tutti.Message{{Buf: w.src, Peer: w.partner()}}
	w.replaceCall(func(ctx context.Context, w *Workload) (err error) {
		for sender := 0; sender < 2 && err == nil; sender++ {
			if w.rank == sender {
				err = w.comm.Exchange(ctx, nil, sends)
			} else {
				err = w.comm.Exchange(ctx, recvs, nil)
			}
		}
		return err
	})
}

func (w *Workload) replaceCall(call func(context.Context, *Workload) error) {
	own := *w.operation
	own.call, w.operation = call, &own
}
