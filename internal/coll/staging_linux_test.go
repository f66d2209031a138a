package coll

import (
	"log/slog"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/shared"
)

func TestStagingBuffersAreFew(t *testing.T) {
	pool := StagingPool{Log: slog.Default()}
	var taken []stagingBuffer
	for range 2 * maxStagingBuffers {
		if next := pool.get(); next != nil {
			taken = append(taken, next)
		}
	}
	for _, used := range taken {
		pool.put(used, false)
	}
	if err := pool.Close(); err != nil || len(taken) != maxStagingBuffers {
		t.Errorf("got %d buffers at once, and the error %v", len(taken), err)
	}
	if pool.refused = time.Now().Add(time.Hour); pool.get() != nil {
		t.Error("a buffer is asked for straight after a refusal")
	}
}

func TestAStagingBufferIsNotUsedAgainAfterAFailure(t *testing.T) {
	pool := StagingPool{Log: slog.Default()}
	used := pool.get()
	if pool.put(used, true); used == nil || len(pool.free) > 0 || shared.Find(used) != nil {
		t.Error("a buffer that a peer may still write to has been kept")
	}
}
