package protocol

import (
	"context"
	"log/slog"
	"sync"
)

// warnOnce passes each warning on once in a process. All of its pairs would give the same, such as why RDMA cannot be used.
type warnOnce struct{ slog.Handler }

var warned sync.Map

func (h warnOnce) Handle(ctx context.Context, r slog.Record) error {
	if r.Level == slog.LevelWarn {
		if _, before := warned.LoadOrStore(r.Message, nil); before {
			return nil
		}
	}
	return h.Handler.Handle(ctx, r)
}

func (h warnOnce) WithAttrs(attrs []slog.Attr) slog.Handler {
	return warnOnce{h.Handler.WithAttrs(attrs)}
}
