// Package after runs a function when a context ends, and lets its owner wait for it.
package after

import (
	"context"
	"sync"
)

// Done is [context.AfterFunc], except that stop does not return while fn runs.
//
// It is for closing a connection. A second Close returns at once, while the first may not have reached the
// kernel yet, so an owner that did not wait would leave a descriptor and a goroutine behind for a moment.
func Done(ctx context.Context, fn func()) (stop func() bool) {
	ran := make(chan struct{})
	prevent := context.AfterFunc(ctx, func() {
		defer close(ran)
		fn()
	})
	return sync.OnceValue(func() bool {
		prevented := prevent()
		if !prevented {
			<-ran
		}
		return prevented
	})
}
