package protocol

import (
	"encoding/binary"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/tutti/tutti/internal/job/handshake"
)

// Version is the greeting of both ends. It changes with every change to a message.
const Version = "gpu 5"

// DefaultPort is where a server listens unless it is told otherwise.
const DefaultPort = "7070"

// Token returns the server's secret, as the environment gives it.
func Token() (string, error) {
	if token := strings.TrimSpace(os.Getenv("TUTTI_GPU_TOKEN")); token != "" {
		return token, nil
	}
	token, err := handshake.UserToken()
	if err != nil {
		return "", fmt.Errorf("%w; set TUTTI_GPU_TOKEN to one secret for the GPU server and its clients", err)
	}
	return token, nil
}

// ServerKey returns the key of the first handshake.
func ServerKey(token string, encrypt bool) (*handshake.Key, error) {
	return handshake.NewKey(token, "gpu server", encrypt)
}

// WorkerSecret returns what a job's worker holds in place of the server's token.
func WorkerSecret(server *handshake.Key, job []byte) []byte {
	return server.Derive("job " + string(job))
}

// WorkerKey returns the key of the second handshake.
func WorkerKey(secret []byte, encrypt bool) (*handshake.Key, error) {
	return handshake.NewKey(string(secret), "gpu worker", encrypt)
}

// Greet returns a client's greeting to its worker: how long either end may be silent, or zero for ever.
func Greet(timeout time.Duration) []byte { return binary.AppendUvarint(nil, uint64(timeout)) }

// TimeoutOf is the inverse of Greet.
func TimeoutOf(greeting []byte) time.Duration {
	timeout, _ := binary.Uvarint(greeting)
	return max(time.Duration(timeout), 0)
}

// HeartbeatPeriod returns how often each end gives a sign of life.
func HeartbeatPeriod(timeout time.Duration) time.Duration {
	const shortest, longest = 10 * time.Millisecond, 250 * time.Millisecond
	if timeout == 0 {
		return longest
	}
	return min(max(timeout/4, shortest), longest)
}
